"""The `Skeleton`: the exact model that was trained, and the lazy tensor behind each of its names."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fsdp_convert.checkpoint.adapters import peft_root
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.skip_reasons import Fate, Fates, Reason
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.libraries.architecture import Architecture, Assembly, Raw
from fsdp_convert.libraries.state import Placed
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.classes import choose_class
from fsdp_convert.skeleton.extras import Extras, find_extras, without_peft
from fsdp_convert.skeleton.matching import Fit
from fsdp_convert.skeleton.optimizer import evaluation_weights
from fsdp_convert.skeleton.skipping import check_replicas, may_be_buffer, skip_state, skip_tied
from fsdp_convert.skeleton.unnamed import has_flat_parameters
from fsdp_convert.skeleton.weights import carried_tensors, full_weights, refuse_unexpected
from fsdp_convert.tensors.lazy import Lazy

if TYPE_CHECKING:
    from fsdp_convert.skeleton.lora.adapter import Adapter


@dataclass(frozen=True)
class Skeleton:
    sources: tuple[Checkpoint, ...]  # several for an average, with the latest last
    architecture: Architecture
    base: Base
    prefix: str  # of the model's keys in the checkpoint
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    fates: Fates
    notes: Notes  # later stages add theirs
    from_base: Placed = field(default_factory=Placed)  # the base's weights, by the same names
    adapter: "Adapter | None" = None  # one that is not merged into `weights`
    unmerged: "Skeleton | None" = None  # what this was before its adapter was merged
    carried: dict[str, Lazy] = field(default_factory=dict)  # for the weight files, though the class does not load them
    extras: Extras = field(default_factory=Extras)
    is_resized: bool = False  # its vocabulary is not the base's

    @property
    def checkpoint(self) -> Checkpoint:
        """The source whose step, config and tokenizer the output takes."""
        return self.sources[-1]

    @property
    def is_raw(self) -> bool:
        """Whether its tensors keep their own names, with no model behind them, as under --raw."""
        return self.architecture.library is None

    @property
    def trained(self) -> "Skeleton":
        """The model as the checkpoint holds it."""
        return self.unmerged or self

    @property
    def assembly(self) -> Assembly:
        if self.adapter is None:
            return Assembly(self.architecture, self.weights)
        return Assembly(self.architecture, self.weights, self.adapter.config, self.adapter.tensors)

    def require_frozen_weights(self, purpose: str) -> None:
        """Raise unless all the weights that the adapter was trained on are known."""
        if self.adapter is None or not self.adapter.lost:
            return
        if obstacle := self.base.weights.obstacle:
            raise ModelError(
                f"{self.base.name} is quantised, and {purpose} needs full-precision weights: {obstacle}. Pass the "
                "unquantised model as --base (a QLoRA adapter merges into that), and quantise the result afterwards."
            )
        if not self.base.tensors:
            raise ModelError(
                f"{purpose.capitalize()} needs the base's weights, which the checkpoint does not hold, and "
                f"{self.base.fault or f'{self.base.name} has none that can be read here.'} Pass the model that the "
                "adapter was trained on as --base."
            )
        raise ModelError(
            f"{purpose.capitalize()} needs {some(self.adapter.lost)}, which neither the checkpoint nor "
            f"{self.base.name} holds in the trained shape. Pass as --base the model exactly as it was when the "
            "adapter was added."
        )

    def with_merged(self, weights: dict[str, Lazy]) -> "Skeleton":
        """The skeleton whose `weights` hold this one's frozen weights and its adapter."""
        fates = Fates()
        fates.add(self.assembly.tensors(), Reason.DUPLICATE)
        architecture, weights = skip_tied(self.architecture, weights, fates, self.notes)
        if self.carried:
            self.notes.add(
                "note", "carried-over", f"carried over, though the class does not load them: {some(self.carried, 2)}"
            )
        fates = Fates(self.fates | fates)
        return replace(self, architecture=architecture, weights=weights, fates=fates, adapter=None, unmerged=self)


def build_skeleton(
    checkpoint: Checkpoint,
    base: Base,
    options: SourceOptions,
    notes: Notes,
    *,
    drops_frozen: bool = False,
    needs_alpha: bool = True,
    resumes: bool = False,
) -> Skeleton:
    """Find the class that was trained, correct its config, and account for every parameter and stored tensor.

    `drops_frozen` says that an adapter is kept without its frozen weights, so they are compared whole with the base's.
    Without `needs_alpha`, an adapter's config may lack its alpha. That suits only commands that never apply it.
    `resumes` says that training is to go on, and so needs the weights as stored and not those to evaluate.
    """
    tensors = checkpoint.tensors if resumes else evaluation_weights(checkpoint, notes)
    fit = choose_class(replace(checkpoint, tensors=tensors), base, options, notes)
    _check_replicas(fit, notes)
    base, before = fit.base, fit.architecture.as_base(fit.base.plain_config).vocabulary
    fit = fit.rebuilt(fit.architecture.resized(fit.proven_shapes, notes))
    architecture, fates, is_resized = fit.architecture, fit.skipped, fit.architecture.vocabulary != before
    for prefix, label in fit.other_models.items():
        fates.add(fit.by_owner.get(prefix, {}).values(), Fate(Reason.OTHER_MODEL, label))
    adapter, unexpected, outside = None, fit.unexpected, fit.outside
    if fit.is_peft:
        from fsdp_convert.skeleton.lora.adapter import recover_adapter  # peft takes long to import

        adapter = recover_adapter(
            fit, fates, notes, is_resized=is_resized, drops_frozen=drops_frozen, needs_alpha=needs_alpha
        )
        weights, unexpected, own = adapter.weights, adapter.unexpected, set(adapter.tensors.values())
        outside = {key: tensor for key, tensor in outside.items() if tensor not in own and tensor not in fates}
        if peft_root(fit.prefix) not in (None, fit.prefix):
            outside = without_peft(outside, adapter.name, fates)
    else:
        if base.is_quantized:
            notes.add(
                "correction",
                "quantization-config-dropped",
                "quantization_config is dropped, since the checkpoint's weights are not quantised",
            )
        architecture, weights = skip_tied(architecture, full_weights(fit, notes), fates, notes)
    unexpected = unexpected | skip_state(fit, fates, notes)
    carried = carried_tensors(fit, unexpected, Notes() if adapter else notes)
    unexpected = {name: tensor for name, tensor in unexpected.items() if name not in carried}
    refuse_unexpected(fit, unexpected)
    if base.fault:
        notes.add(
            "warning", "base-unreadable", f"the base's weights are not consulted for names and dtypes: {base.fault}"
        )
    return Skeleton(
        sources=(checkpoint,),
        architecture=architecture,
        base=base,
        prefix=fit.prefix,
        weights=weights,
        fates=fates,
        notes=notes,
        from_base=fit.from_base,
        adapter=adapter,
        carried=carried,
        extras=find_extras(fit, unexpected, outside, notes),
        is_resized=is_resized,
    )


def _check_replicas(fit: Fit, notes: Notes) -> None:
    """This precedes the check of shapes, which would blame the base for one rank's share of the experts."""
    others = [*fit.unexpected.values(), *fit.outside.values()]
    buffers = [tensor for name, tensor in fit.placed.tensors.items() if name not in fit.architecture.parameters]
    tensors = {*fit.tensors.values(), *others} - {*fit.state.values()}
    in_order = [tensor for tensor in fit.renamed.values() if tensor in tensors]
    check_replicas(fit.checkpoint, in_order, [*buffers, *filter(may_be_buffer, others)], notes)


def raw_skeleton(checkpoint: Checkpoint, notes: Notes, *, resumes: bool = False) -> Skeleton:
    """That of --raw: the checkpoint's tensors under the names that `load_state_dict` takes."""
    tensors = checkpoint.tensors if resumes else evaluation_weights(checkpoint, notes)
    chosen, fates = {key: tensors[key] for key in _selected(checkpoint)}, Fates()
    fates.add((tensor for key, tensor in checkpoint.tensors.items() if key not in chosen), Reason.NOT_SELECTED)
    sections = {checkpoint.sections[key] for key in chosen}
    prefix = sections.pop() if len(sections) == 1 else ""
    weights = {key.removeprefix(prefix): tensor for key, tensor in chosen.items()}
    if has_flat_parameters(weights):
        notes.add(
            "warning",
            "flat-parameters",
            "the tensors are FSDP's flat parameters, which only --base can cut back into named ones",
        )
    else:
        check_replicas(checkpoint, weights.values(), filter(may_be_buffer, weights.values()), notes)
    if not checkpoint.contents.has_whole_shapes:
        notes.add(
            "warning",
            "no-whole-shapes",
            "these files store no whole shapes, so without --base a lost last rank cannot be noticed",
        )
    architecture = Raw({}, "", checkpoint.name, stored_shapes={name: tensor.shape for name, tensor in weights.items()})
    return Skeleton((checkpoint,), architecture, Base.absent(checkpoint), prefix, weights, fates, notes)


def _selected(checkpoint: Checkpoint) -> dict[str, Lazy]:
    if checkpoint.select is None:
        return checkpoint.tensors
    sections = {key: f".{section or 'model.'}" for key, section in checkpoint.sections.items()}
    if chosen := {key: t for key, t in checkpoint.tensors.items() if f".{checkpoint.select}." in sections[key]}:
        return chosen
    parts = some(sorted({section.strip(".") for section in sections.values()}))
    raise CheckpointError(
        f"--select {checkpoint.select} does not name a part of {checkpoint.place}. It holds: {parts}."
    )
