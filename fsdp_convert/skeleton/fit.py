"""Fitting a checkpoint's tensors to a model class."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, Sorted, lora_part, plain_name, sort_tensors
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.transformers.blueprint import Blueprint, Model
from fsdp_convert.libraries.transformers.conversions import (
    Placed,
    default_disk_names,
    load_as_saved,
    load_state,
    shapes_of,
)
from fsdp_convert.libraries.transformers.ties import alias_groups, embedding_names, with_aliases
from fsdp_convert.messages import some
from fsdp_convert.skeleton.flat import has_flat_parameters, unflatten
from fsdp_convert.skeleton.namings.titan import from_titan, titan_prefixes
from fsdp_convert.skeleton.prefixes import choose_prefix, model_label, model_prefixes
from fsdp_convert.tensors.lazy import Lazy

_STALE = re.compile(
    r"(.*\.)?(inv_freq|masked_bias|position_ids|token_type_ids|causal_mask|freqs_cis|(cos|sin)_cached|_float_tensor"
    r"|_extra_state|tokens_per_expert|n_averaged|(attn|attention)\.bias|(en|de)coder\.version)"
)


def is_computed(name: str) -> bool:
    """Whether a buffer of this name follows from the config alone."""
    return bool(_STALE.fullmatch(name))


def stale_names(model: Model, tensors: dict[str, Lazy]) -> set[str]:
    """Buffers that older versions stored, and that the model now computes for itself."""
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return {name for name in tensors if name in computed or is_computed(name)}


@dataclass
class Fit:
    blueprint: Blueprint
    base: Base
    prefix: str
    tensors: dict[str, Lazy]  # those under the prefix, without it
    outside: dict[str, Lazy]
    other_models: dict[str, str]  # prefix -> label
    is_peft: bool
    as_saved: bool
    rivals: list[str] = field(default_factory=list)  # classes that fit as well

    @cached_property
    def model(self) -> Model:
        return self.blueprint.shared()

    @cached_property
    def sorted(self) -> Sorted:
        return sort_tensors(self.tensors) if self.is_peft else Sorted(self.tensors)

    @cached_property
    def placed(self) -> Placed:
        copies = {name: tensor for copies in self.sorted.copies.values() for name, tensor in copies.items()}
        return (load_as_saved if self.as_saved else load_state)(self.model, copies | self.sorted.plain)

    @cached_property
    def from_base(self) -> Placed:
        return load_as_saved(self.model, self.base.tensors)

    @cached_property
    def groups(self) -> list[list[str]]:
        return alias_groups(self.model, self.blueprint.config)

    @cached_property
    def strays(self) -> dict[str, Lazy]:
        """The tensors under the prefix that have no place in the model, and may have been trained."""
        stale = stale_names(self.model, self.placed.unplaced)
        return {name: tensor for name, tensor in self.placed.unplaced.items() if name not in stale}

    @cached_property
    def leans_on_base(self) -> bool:
        """Whether this is an adapter that was saved without the model beneath it."""
        return self.is_peft and 4 * len(self.placed.tensors) <= 3 * len(shapes_of(self.model))

    def missing(self) -> list[str]:
        """The parameters that nothing supplies. An adapter leaves most of them to the base."""
        if self.leans_on_base and not self.base.tensors:
            return []
        held = with_aliases((self.from_base.tensors if self.leans_on_base else {}) | self.placed.tensors, self.groups)
        optional = self.model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if name not in held and (parameter.requires_grad or not any(re.search(skip, name) for skip in optional))
        ]

    def misfit(self) -> tuple[int, int]:
        """Lower is better. An adapter's base may lack a part, but its own tensors must all have a place."""
        modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        adapted = {plain_name(module) for modules in self.sorted.lora.values() for module in modules}
        excused = () if self.is_peft and not self.leans_on_base else self.base.tensors
        left = len(self.strays.keys() - excused) + len(self.outside) + len(adapted - modules)
        return (left, len(self.missing())) if self.is_peft else (left + len(self.missing()), len(self.strays))

    def rebuilt(self, blueprint: Blueprint) -> "Fit":
        return replace(self, blueprint=blueprint)


def translate(tensors: dict[str, Lazy], model: Model, world_size: int) -> dict[str, Lazy]:
    """Undo the forms that are a trainer's own, and not any version of transformers'."""
    if has_flat_parameters(tensors):
        return unflatten(tensors, model, world_size)
    prefixes = titan_prefixes(tensors, model.config)
    return from_titan(tensors, prefixes, model.config) if prefixes else tensors


def _find_models(tensors: dict[str, Lazy], sections: set[str], model: Model, base: Base) -> list[str]:
    """Version 4's names are worked out only where the model's and the base's own leave many tensors unexplained."""
    names = [f"{plain_name(found[1])}.weight" if (found := lora_part(key)) else plain_name(key) for key in tensors]
    known = {*shapes_of(model), *base.tensors}
    prefixes = model_prefixes(names, sections, known)
    explained = sum(name[len(prefix) :] in known for prefix in prefixes for name in names if name.startswith(prefix))
    if explained > 0.9 * len(names):
        return prefixes
    return model_prefixes(names, sections, known | default_disk_names(model))


def _under(
    prefixes: list[str], tensors: dict[str, Lazy], checkpoint: Checkpoint, blueprint: Blueprint, base: Base
) -> Fit:
    prefix = choose_prefix(prefixes, checkpoint.select)
    others = {other: model_label(other, prefixes) for other in prefixes if other != prefix}
    own, outside = {}, {}
    for key, tensor in tensors.items():
        owner = max((candidate for candidate in prefixes if key.startswith(candidate)), key=len, default=None)
        if owner == prefix:
            own[key.removeprefix(prefix)] = tensor
        elif owner is None:
            outside[key] = tensor
    is_peft = prefix.endswith(PEFT_PREFIX) or any(lora_part(key) for key in own)
    return Fit(blueprint, base, prefix, own, outside, others, is_peft, checkpoint.layout.is_pretrained)


def _try(checkpoint: Checkpoint, blueprint: Blueprint, base: Base) -> Fit:
    model = blueprint.shared()
    tensors = translate(checkpoint.tensors, model, checkpoint.contents.world_size)
    sections = set(checkpoint.sections.values())
    if not (prefixes := _find_models(tensors, sections, model, base)):
        raise ModelError(
            f"The checkpoint's tensors ({some(tensors, 2)}) are not those of {blueprint.class_name} from "
            f"{base.name} ({some(shapes_of(model), 2)}). Pass the model that training started from as --base, "
            "or --raw to consolidate the tensors under their own names."
        )
    fit, backbone = _under(prefixes, tensors, checkpoint, blueprint, base), f"{model.base_model_prefix}."
    if fit.outside and not fit.is_peft and fit.prefix not in sections and f".{fit.prefix}".endswith(f".{backbone}"):
        # Old names can match best inside the backbone, which would leave the head outside the model.
        wider = _under([prefix.removesuffix(backbone) for prefix in prefixes], tensors, checkpoint, blueprint, base)
        return wider if len(wider.placed.tensors) > len(fit.placed.tensors) else fit
    return fit


def _lost_its_head(fit: Fit, first: Fit) -> bool:
    """A backbone that lies where the base's class keeps it, with no head beside it, is a damaged model."""
    if fit.is_peft or fit.model.base_model is not fit.model:
        return False
    if first.model.base_model is first.model:  # T5 keeps its backbone at the top
        return first.missing() == [embedding_names(first.model)[1]] and not first.strays
    backbone = f"{first.prefix}{first.model.base_model_prefix}."
    return not fit.strays and all((fit.prefix + key).startswith(backbone) for key in fit.tensors)


def fit_class(checkpoint: Checkpoint, blueprint: Blueprint, base: Base, classes: list[str]) -> Fit:
    """The first of `classes` among those that the tensors fit best."""
    fits: list[Fit] = []
    failure: ModelError | None = None
    for name in classes:
        try:
            fit = _try(checkpoint, blueprint.with_class(name), base)
        except ModelError as error:
            failure = failure or error
            continue
        if name == classes[0] and fit.misfit() == (0, 0):
            return fit
        if not (fits and _lost_its_head(fit, fits[0])):
            fits.append(fit)
    if not fits:
        raise failure or ModelError(f"transformers has no class for the model type of {base.name}. Pass --model-class.")
    best = min(fits, key=Fit.misfit)
    if best.blueprint.class_name != classes[0]:
        best.rivals = [fit.blueprint.class_name for fit in fits if fit is not best and fit.misfit() == best.misfit()]
    return best
