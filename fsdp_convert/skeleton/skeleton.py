"""The `Skeleton`: the exact model that was trained, and the lazy tensor behind each of its names."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fsdp_convert.checkpoint.adapters import peft_root
from fsdp_convert.checkpoint.base import AdapterBase, Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.skip_reasons import Skip, SkippedTensors, SkipReason
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.libraries.architecture import Architecture, ModelSpec, Raw
from fsdp_convert.libraries.state import KeyMatch, LoadResult
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.classes import choose_class
from fsdp_convert.skeleton.extras import Extras, find_extras, without_peft
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.optimizer import evaluation_weights
from fsdp_convert.skeleton.skipping import check_replicas, may_be_buffer, skip_state, skip_tied
from fsdp_convert.skeleton.unnamed import has_flat_parameters
from fsdp_convert.skeleton.weights import full_weights, passthrough_tensors, refuse_unexpected
from fsdp_convert.tensors.computed import is_merged
from fsdp_convert.tensors.lazy import Lazy, main_dtype

if TYPE_CHECKING:
    from fsdp_convert.skeleton.lora.adapter import Adapter


@dataclass(frozen=True)
class Skeleton:
    sources: tuple[Checkpoint, ...]  # several for an average, with the latest last
    architecture: Architecture
    base: Base
    prefix: str  # of the model's keys in the checkpoint
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    skipped: SkippedTensors
    notes: Notes  # later stages add theirs
    from_base: LoadResult = field(default_factory=LoadResult)  # the base's weights, by the same names
    adapter: "Adapter | None" = None  # one that is not merged into `weights`
    unmerged: "Skeleton | None" = None  # what this was before its adapter was merged or split
    base_adapter: "Skeleton | None" = None  # if the base is an adapter, that one merged into its own base
    passthrough: dict[str, Lazy] = field(default_factory=dict)  # written, though the class does not load them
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
    def pretrained(self) -> LoadResult:
        """The weights of the model that the base is, or that lies beneath its adapters."""
        return self.base_adapter.pretrained if self.base_adapter else self.from_base

    @property
    def spec(self) -> ModelSpec:
        if self.adapter is None:
            return ModelSpec(self.architecture, self.weights)
        return ModelSpec(self.architecture, self.weights, self.adapter.config, self.adapter.tensors)

    def without_aliases(self, weights: dict[str, Lazy]) -> dict[str, Lazy]:
        """Each tied tensor under the names that the base stores it under, or else once."""
        dropped: set[str] = set()
        for group in self.architecture.ties:
            if len({weights.get(name) for name in group}) == 1:
                dropped |= set(group) - set([name for name in group if name in self.from_base.tensors] or group[:1])
        return {name: weights[name] for name in self.architecture.shapes if name in weights and name not in dropped}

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

    def with_split_experts(self) -> "Skeleton":
        """The skeleton for --split-experts, which is this one unless its adapter is on fused experts."""
        if self.adapter and (split := self.adapter.with_split_experts(self.architecture)):
            return replace(self, adapter=split, unmerged=self)
        self.notes.add(
            "note", "option-ignored", "--split-experts: no effect, since no LoRA on fused experts is written"
        )
        return self

    def with_merged(self, weights: dict[str, Lazy]) -> "Skeleton":
        """The skeleton whose `weights` hold this one's frozen weights and its adapter."""
        assert self.adapter is not None
        skipped = SkippedTensors()
        skipped.add(set(self.spec.tensors()) - self.adapter.replaced, SkipReason.DUPLICATE)
        architecture, weights = skip_tied(self.architecture, weights, skipped, self.notes)
        skipped = SkippedTensors(self.skipped | skipped)
        return replace(self, architecture=architecture, weights=weights, skipped=skipped, adapter=None, unmerged=self)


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
    base, base_adapter = _merge_base(base, options, notes) if isinstance(base, AdapterBase) else (base, None)
    match = choose_class(replace(checkpoint, tensors=tensors), base, options, notes)
    _check_replicas(match, notes)
    base, before = match.base, match.architecture.as_base(match.base.plain_config).vocabulary
    match = match.rebuilt(match.architecture.resized(match.proven_shapes, notes))
    architecture, skipped, is_resized = match.architecture, match.skipped, match.architecture.vocabulary != before
    for prefix, label in match.other_models.items():
        skipped.add(match.by_owner.get(prefix, {}).values(), Skip(SkipReason.OTHER_MODEL, label))
    adapter, unexpected, outside = None, match.unexpected, match.outside
    if match.is_peft:
        from fsdp_convert.skeleton.lora.adapter import recover_adapter  # peft takes long to import

        adapter = recover_adapter(
            match, skipped, notes, is_resized=is_resized, drops_frozen=drops_frozen, needs_alpha=needs_alpha
        )
        weights, unexpected, own = adapter.weights, adapter.unexpected, set(adapter.tensors.values())
        outside = {key: tensor for key, tensor in outside.items() if tensor not in own and tensor not in skipped}
        if peft_root(match.prefix) not in (None, match.prefix):
            outside = without_peft(outside, adapter.name, skipped)
    else:
        architecture, weights = skip_tied(architecture, full_weights(match, notes), skipped, notes)
    unexpected = unexpected | skip_state(match, skipped, notes)
    # A trainer loads a whole model strictly, so the files that it resumes from have no room for more.
    passthrough = {} if resumes and not adapter else passthrough_tensors(match, unexpected)
    unexpected = {name: tensor for name, tensor in unexpected.items() if name not in passthrough}
    refuse_unexpected(match, unexpected)
    if base.fault:
        notes.add(
            "warning", "base-unreadable", f"the base's weights are not consulted for names and dtypes: {base.fault}"
        )
    return Skeleton(
        sources=(checkpoint,),
        architecture=architecture,
        base=base,
        prefix=match.prefix,
        weights=weights,
        skipped=skipped,
        notes=notes,
        from_base=match.from_base,
        adapter=adapter,
        base_adapter=base_adapter,
        passthrough=passthrough,
        extras=find_extras(match, unexpected, outside, notes),
        is_resized=is_resized,
    )


def _merge_base(base: AdapterBase, options: SourceOptions, notes: Notes) -> tuple[Base, Skeleton]:
    """The base as `--merge` would write it, but lazy and unrounded, and the skeleton that it comes from."""
    from fsdp_convert.libraries.peft.merge import merged_weights  # peft takes long to import

    own_notes = Notes()
    own_options = SourceOptions(subfolder=options.subfolder, trust_remote_code=options.trust_remote_code)
    try:
        trained = build_skeleton(base.checkpoint(own_notes), base.adapted, own_options, own_notes)
        if (adapter := trained.adapter) is None:
            raise ModelError(f"{base.file} holds none of PEFT's tensors.")
        adapter.require_mergeable()
        trained.require_frozen_weights("a merge")
        if trained.architecture.subfolder or trained.architecture.chain:
            raise ModelError("It adapts one part of a pipeline.")
        if variant := adapter.why_not_streamed:
            raise ModelError(f"{variant} is merged only in memory.")
    except ModelError as error:
        raise ModelError(
            f"The base {base.name} is an adapter. Convert it with --merge first, and pass the result as --base, since "
            f"it cannot be merged into {base.adapted.name} as it is read: {error}"
        ) from error
    merged = trained.with_merged(merged_weights(adapter.model, adapter.weights, adapter.tensors))
    if tied := [name for group in trained.architecture.ties for name in group if is_merged(merged.weights[name])]:
        raise ModelError(
            f"The base {base.name} is an adapter on the tied weight {tied[0]}. PEFT's merge adds its update to every "
            "layer that shares that weight, and nothing shows whether training did so. Save the model as it was when "
            "the new adapter was added, and pass that folder as --base."
        )
    notes.add("note", "base-is-adapter", f"the base is {base.adapted.name} with the adapter {base.name} merged in")
    for note in own_notes:
        if note.kind in ("warning", "correction") or note.code == "base-is-adapter":
            notes.add(note.kind, note.code, f"{base.name}: {note.text}")
    tensors = merged.architecture.name_for_disk(merged.without_aliases(merged.weights), merged.from_base)
    config = merged.architecture.config_files(main_dtype(merged.pretrained.tensors.values()))["config.json"]
    return base.merged(config, merged.passthrough | tensors), merged


def _check_replicas(match: ModelMatch, notes: Notes) -> None:
    """This precedes the check of shapes, which would blame the base for one rank's share of the experts."""
    others = [*match.unexpected.values(), *match.outside.values()]
    buffers = [tensor for name, tensor in match.loaded.tensors.items() if name not in match.architecture.parameters]
    tensors = {*match.tensors.values(), *others} - {*match.state.values()}
    in_order = [tensor for tensor in match.renamed.values() if tensor in tensors]
    check_replicas(match.checkpoint, in_order, [*buffers, *filter(may_be_buffer, others)], notes)


def raw_skeleton(checkpoint: Checkpoint, notes: Notes, *, resumes: bool = False) -> Skeleton:
    """That of --raw: the checkpoint's tensors under the names that `load_state_dict` takes."""
    tensors = checkpoint.tensors if resumes else evaluation_weights(checkpoint, notes)
    chosen, skipped = {key: tensors[key] for key in _selected(checkpoint)}, SkippedTensors()
    skipped.add((tensor for key, tensor in checkpoint.tensors.items() if key not in chosen), SkipReason.NOT_SELECTED)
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
    return Skeleton((checkpoint,), architecture, Base.absent(checkpoint), prefix, weights, skipped, notes)


def with_given_config(raw: Skeleton, base: Base) -> Skeleton:
    """Under --raw, the base's config goes along, unless its weights show that it is for other names or shapes."""
    keys = KeyMatch(base.tensors, raw.architecture.shapes)
    is_for_others = 2 * len(keys.unexpected) > len(base.tensors) or keys.wrong_shape
    return raw if is_for_others or base.is_quantized else replace(raw, base=base)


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
