"""Fitting a checkpoint's tensors to one architecture."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fsdp_convert.checkpoint.adapters import (
    PEFT_PREFIX,
    PROMPT_PREFIX,
    PeftTensors,
    is_peft_key,
    lora_part,
    plain_name,
    prompt_root,
    sort_tensors,
)
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import trained_names
from fsdp_convert.checkpoint.skip_reasons import SkippedTensors, SkipReason
from fsdp_convert.checkpoint.training_state import may_be_state
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.libraries.state import LoadResult, with_aliases
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.key_mappings.draft import suggest_names
from fsdp_convert.skeleton.key_mappings.renaming import apply_mapping
from fsdp_convert.skeleton.padding import without_padding
from fsdp_convert.skeleton.prefixes import choose_prefix, model_label, model_prefixes, peft_roots, wraps_more
from fsdp_convert.skeleton.unnamed import has_flat_parameters, name_average_slots, name_shadow_parameters, unflatten
from fsdp_convert.tensors.lazy import Lazy


@dataclass
class ModelMatch:
    """How well one architecture explains a checkpoint: which tensors have a place in it, and what is left over."""

    checkpoint: Checkpoint
    architecture: Architecture
    base: Base
    options: SourceOptions
    renamed: dict[str, Lazy]  # the checkpoint's tensors, once a trainer's own names are undone
    skipped: SkippedTensors  # this and the notes count only if the architecture is chosen
    notes: Notes
    prefix: str  # of the chosen model's keys
    other_models: dict[str, str] = field(default_factory=dict)  # prefix -> label
    is_peft_root: bool = False  # the prefix is where a `PeftModel` keeps its model
    is_prompt: bool = False  # a learnt prompt lies beside the model

    def _owner(self, key: str) -> str | None:
        owners = (prefix for prefix in (self.prefix, *self.other_models) if key.startswith(prefix))
        return max(owners, key=len, default=None)

    @cached_property
    def by_owner(self) -> dict[str | None, dict[str, Lazy]]:
        """The tensors of each model by its prefix, and under None those of no model."""
        owned: dict[str | None, dict[str, Lazy]] = {self.prefix: {}, None: {}}
        for key, tensor in self.renamed.items():
            owned.setdefault(self._owner(key), {})[key] = tensor
        return owned

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        """Those under the prefix, without it."""
        return {key.removeprefix(self.prefix): tensor for key, tensor in self.by_owner[self.prefix].items()}

    @property
    def outside(self) -> dict[str, Lazy]:
        return self.by_owner[None]

    @cached_property
    def is_peft(self) -> bool:
        """A model whose own class has LoRA layers is not PEFT's, and nor is one that only lies where PEFT's would."""
        foreign = self.tensors.keys() - self.architecture.shapes.keys()
        if self.is_prompt or any(map(lora_part, foreign)):
            return True
        if not self.is_peft_root or not foreign:
            return False
        unmatched = self.architecture.match_state(self.tensors).unmatched
        is_changed = any(self.is_inside(name) and not self._may_be_state(name) for name in unmatched)
        return is_changed or any(map(is_peft_key, foreign))

    def is_inside(self, name: str) -> bool:
        """Whether a tensor lies within one of the model's modules, and so would change what the model computes."""
        return name.partition(".")[0] in self.architecture.modules

    @cached_property
    def trained(self) -> list[str] | None:
        """The parameters that the optimizer updated, named as `tensors` are. None if its state does not tell."""
        if (names := trained_names(self.checkpoint)) is None:
            return None
        sections = (section for section in set(self.checkpoint.sections.values()) if self.prefix.startswith(section))
        wrapper = self.prefix.removeprefix(max(sections, key=len, default=""))
        # The optimizer may have been built on the wrapper, or on the model itself.
        inner = (name if name in self.tensors else name.removeprefix(wrapper) for name in names)
        return [name.rpartition(PEFT_PREFIX)[2] for name in inner]

    @cached_property
    def sorted(self) -> PeftTensors:
        return sort_tensors(self.tensors) if self.is_peft else PeftTensors(self.tensors)

    @cached_property
    def loaded(self) -> LoadResult:
        copies = {name: tensor for copies in self.sorted.copies.values() for name, tensor in copies.items()}
        is_saved = self.checkpoint.layout.is_pretrained
        place = self.architecture.match_saved if is_saved else self.architecture.match_state
        return place(copies | self.sorted.plain)

    @cached_property
    def from_base(self) -> LoadResult:
        return self.architecture.match_base(self.base.tensors)

    @cached_property
    def base_weights(self) -> dict[str, Lazy]:
        """The base's tensors under all their tied names."""
        return with_aliases(self.from_base.tensors, self.architecture.ties)

    @cached_property
    def stored_weights(self) -> dict[str, Lazy]:
        """The checkpoint's tensors under all their tied names."""
        return with_aliases(self.loaded.tensors, self.architecture.ties)

    def _may_be_state(self, name: str) -> bool:
        return name in self.architecture.buffers or may_be_state(name)

    @cached_property
    def state(self) -> dict[str, Lazy]:
        """The tensors with no place in the model that are named like state. `skipping.py` decides on each."""
        return {name: tensor for name, tensor in self.loaded.unmatched.items() if self._may_be_state(name)}

    @cached_property
    def unexpected(self) -> dict[str, Lazy]:
        """The other tensors under the prefix that have no place in the model."""
        return {name: tensor for name, tensor in self.loaded.unmatched.items() if name not in self.state}

    @cached_property
    def is_adapter_only(self) -> bool:
        """Whether this is an adapter that was saved without the model that it adapts."""
        return self.is_peft and 4 * len(self.loaded.tensors) <= 3 * len(self.architecture.shapes)

    @cached_property
    def missing(self) -> list[str]:
        """The parameters that the checkpoint lacks. An adapter leaves most of them to the base."""
        if self.is_adapter_only and not self.base.tensors:
            return []
        held = (self.base_weights if self.is_adapter_only else {}) | self.stored_weights
        return [
            name
            for name, is_trainable in self.architecture.parameters.items()
            if name not in held and (is_trainable or not self.architecture.may_be_absent(name))
        ]

    @cached_property
    def mismatch(self) -> tuple[int, int]:
        """Lower is better. An adapter's base may lack a part, but its own tensors must all have a place."""
        adapted = {plain_name(module) for modules in self.sorted.lora.values() for module in modules}
        excused = () if self.is_peft and not self.is_adapter_only else self.base.tensors
        chained = self.architecture.chain.folders if self.architecture.chain else {}
        left = len(self.unexpected.keys() - excused) + len(adapted - self.architecture.modules)
        left += 0 if self.is_prompt else sum(chained.keys().isdisjoint(key.split(".")) for key in self.outside)
        missing = set(self.missing)
        if missing and self.options.frozen_from_base:
            missing -= self.base_weights.keys()
        return (left, len(missing)) if self.is_peft else (left + len(missing), len(self.unexpected))

    @cached_property
    def proven_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the stored weights, and those that an adapter's two factors imply for the weight that they adapt."""
        shapes = {name: tensor.shape for name, tensor in self.loaded.tensors.items()}
        for module, parts in (item for modules in self.sorted.lora.values() for item in modules.items()):
            is_embedding = "lora_embedding_A" in parts
            names = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
            down, up = (parts[name].shape if name in parts else () for name in names)
            if len(down) == len(up) == 2:
                name, _ = self.architecture.memory_name(f"{plain_name(module)}.weight")
                shapes[name] = (down[1], up[0]) if is_embedding else (up[0], down[1])
        return shapes

    @property
    def rank(self) -> tuple[int, ...]:
        """`mismatch`, and then the number of wrong shapes, which tells apart parts that have the same names."""
        shapes = self.architecture.shapes
        return (
            *self.mismatch,
            sum(shape[1:] != shapes.get(name, shape)[1:] for name, shape in self.proven_shapes.items()),
        )

    def rebuilt(self, architecture: Architecture) -> "ModelMatch":
        return self if architecture is self.architecture else replace(self, architecture=architecture)


def translate(
    tensors: dict[str, Lazy],
    architecture: Architecture,
    world_size: int,
    names: StrPath | None,
    skipped: SkippedTensors,
    notes: Notes,
    run: dict[str, Any] | None = None,
) -> dict[str, Lazy]:
    """Undo the forms that are a trainer's own. `names` is the user's --names, and `run` the trainer's settings."""
    if not has_flat_parameters(tensors):
        tensors = name_shadow_parameters(name_average_slots(tensors), architecture)
        return apply_mapping(tensors, architecture.settings, architecture.shapes, names, skipped, notes, run)
    named = unflatten(tensors, architecture, world_size)
    skipped.add(
        (tensor for key, tensor in tensors.items() if named.get(key, tensor) is not tensor), SkipReason.DUPLICATE
    )
    notes.add(
        "assumption",
        "flat-order-assumed",
        "LOCAL_STATE_DICT stores no names, so the model's class is taken to declare its parameters in the order "
        "that it did in training; the forward check's loss shows whether it does",
    )
    return named


def _find_models(
    keys: list[str], sections: set[str], architecture: Architecture, base: Base
) -> tuple[list[str], set[str]]:
    """The prefix of each model, and those of them that are PEFT's."""
    names = [f"{plain_name(found[1])}.weight" if (found := lora_part(key)) else plain_name(key) for key in keys]
    known = {*architecture.shapes, *base.tensors}
    backbone = f"{getattr(architecture.module, 'base_model_prefix', '')}."
    roots = {root for root in peft_roots(keys, known) if not wraps_more(root, names, known, backbone)}
    prefixes = model_prefixes(names, sections, known, roots)
    explained = sum(name[len(prefix) :] in known for prefix in prefixes for name in names if name.startswith(prefix))
    if explained <= 0.9 * len(names):  # older versions had their names on disk in memory, which are slow to work out
        prefixes = model_prefixes(names, sections, known | architecture.disk_names(), roots)
    # A wrapper may call a bare model what the base's class calls it, and its keys then match the base's further out.
    for index, prefix in enumerate(prefixes if architecture.backbone is None else ()):
        inner = {name[len(prefix) :] for name in names if name.startswith(prefix)} & known
        if prefix not in roots and inner and all(name.startswith(backbone) for name in inner):
            is_own = any(name.removeprefix(backbone) in architecture.shapes for name in inner)
            prefixes[index] += backbone if is_own and inner.isdisjoint(architecture.shapes) else ""
    return prefixes, roots


def match_architecture(
    checkpoint: Checkpoint, architecture: Architecture, base: Base, options: SourceOptions
) -> ModelMatch | None:
    """Find the model among the checkpoint's tensors. None if no name is the architecture's."""
    skipped, notes, world_size = SkippedTensors(), Notes(), checkpoint.contents.world_size
    renamed = translate(
        checkpoint.tensors, architecture, world_size, options.names, skipped, notes, checkpoint.settings
    )
    renamed = without_padding(renamed, checkpoint, architecture, notes)
    match_under = partial(ModelMatch, checkpoint, architecture, base, options, renamed, skipped, notes)
    if (root := prompt_root(renamed)) is not None:
        return match_under(root + PROMPT_PREFIX, is_prompt=True)
    sections = set(checkpoint.sections.values())
    prefixes, roots = _find_models(list(renamed), sections, architecture, base)
    if options.names and not prefixes:  # its rows may rename the sections too
        prefixes, roots = _find_models(list(renamed), set(), architecture, base)
    if not prefixes:
        return None

    def under(prefixes: list[str]) -> ModelMatch:
        prefix = choose_prefix(prefixes, checkpoint.select)
        others = {other: model_label(other, prefixes) for other in prefixes if other != prefix}
        return match_under(prefix, others, prefix in roots)

    match, backbone = under(prefixes), architecture.backbone
    if (
        backbone
        and match.outside
        and not match.is_peft
        and match.prefix not in sections
        and f".{match.prefix}".endswith(f".{backbone}")
    ):
        # Old names can match best inside the backbone, which would leave the head outside the model.
        wider = under([prefix.removesuffix(backbone) for prefix in prefixes])
        return wider if len(wider.loaded.tensors) > len(match.loaded.tensors) else match
    return match


# Nothing shows whether the base is at fault, since a trainer's own model code may differ from the class.
IF_BASE_IS_RIGHT = (
    "If --base is the model that training started from, the trainer's model differs from this class: map its tensors "
    "with --names, or pass --raw to consolidate them under their own names."
)


def other_names(tensors: dict[str, Lazy], architecture: Architecture, base: Base) -> ModelError | None:
    """The refusal for tensors that have the model's shapes under names that no table knows."""
    weights = {key: tensor for key, tensor in tensors.items() if not may_be_state(key) or key in architecture.shapes}
    text = suggest_names(weights, architecture.shapes, architecture.match_base(base.tensors).tensors)
    return ModelError(text) if text else None


def not_this_model(checkpoint: Checkpoint, architecture: Architecture, base: Base) -> ModelError:
    return other_names(checkpoint.tensors, architecture, base) or ModelError(
        f"The checkpoint's tensors ({some(checkpoint.tensors, 2)}) are not those of {architecture.class_name} from "
        f"{base.name} ({some(architecture.shapes, 2)}). {IF_BASE_IS_RIGHT}{architecture.upgrade_advice}"
    )
