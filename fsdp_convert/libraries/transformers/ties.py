"""Tied tensors: which names share one, and what follows when training broke the tie."""

import inspect
from typing import Any

from fsdp_convert.libraries.transformers.blueprint import Blueprint, Model
from fsdp_convert.libraries.transformers.config import with_text_field
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import same_values


def embedding_names(model: Model) -> tuple[str | None, str | None]:
    """The names of the input embedding's weight and of the output head's."""
    names = {id(module): name for name, module in reversed(list(model.named_modules(remove_duplicate=False)))}
    found = []
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        try:
            module = getter()
        except (NotImplementedError, AttributeError):
            module = None
        found.append(f"{names[id(module)]}.weight" if id(module) in names and hasattr(module, "weight") else None)
    return found[0], found[1]


def alias_groups(model: Model, config: dict[str, Any] | None = None) -> list[list[str]]:
    """The names that share a tensor. The first of each group is the one that `save_pretrained` keeps."""
    state, tied = model.state_dict(keep_vars=True), dict(getattr(model, "all_tied_weights_keys", None) or {})
    owners: dict[int, str] = {}
    groups = {name: [name] for name in state}
    links = [*tied.items(), *((name, owners.setdefault(id(value), name)) for name, value in state.items())]
    for alias, owner in links:
        if alias in groups and owner in groups and groups[alias] is not groups[owner]:
            joined = groups[owner] + groups[alias]
            groups.update(dict.fromkeys(joined, joined))
    # transformers 5 ties T5's head whatever the config says, and unties it when the files differ.
    is_overruled = (config or {}).get("tie_word_embeddings") is False and model.config.get_text_config() is model.config
    apart = embedding_names(model)[1] if is_overruled else None
    distinct = {id(group): [name for name in group if name != apart] for group in groups.values()}
    return [sorted(group, key=lambda name: name in tied) for group in distinct.values() if len(group) > 1]


def with_aliases(tensors: dict[str, Lazy], groups: list[list[str]]) -> dict[str, Lazy]:
    """Give each absent name of a group the tensor of a present one."""
    result = dict(tensors)
    for group in groups:
        if present := [name for name in group if name in tensors]:
            result |= {name: tensors[present[0]] for name in group if name not in tensors}
    return result


def settle_ties(blueprint: Blueprint, weights: dict[str, Lazy], notes: Notes) -> tuple[Blueprint, dict[str, Lazy]]:
    """Make equal aliases one object, and untie the config where they differ."""
    model, weights, broken = blueprint.shared(), dict(weights), []
    for first, *aliases in alias_groups(model, blueprint.config):
        for alias in (alias for alias in aliases if first in weights and alias in weights):
            if same_values(weights[first], weights[alias]):
                weights[alias] = weights[first]
            else:
                broken.append(f"{alias} differs from {first}")
    if not broken:
        return blueprint, weights
    untied = with_text_field(blueprint, "tie_word_embeddings", False)
    if _flag_only_ties(blueprint, untied):
        notes.add("correction", f"tie_word_embeddings true -> false ({broken[0]})")
        return untied, weights
    notes.add(
        "warning",
        f"{broken[0]}, so both are written. tie_word_embeddings stays as it is, because it also changes how this "
        "model computes: transformers 5 keeps the two apart, but other software may tie them again",
    )
    return blueprint, weights


def _flag_only_ties(tied: Blueprint, untied: Blueprint) -> bool:
    """In T5 and its relatives the flag also scales the logits, for transformers 4 if not for 5."""
    forward = getattr(inspect.unwrap(tied.model_class().forward), "__code__", None)
    before, after = (blueprint.parse().get_text_config().to_dict() for blueprint in (tied, untied))
    if (forward and "tie_word_embeddings" in forward.co_names) or before.get("scale_decoder_outputs"):
        return False
    changed = {key for key in after if before.get(key) != after[key]}
    groups = [alias_groups(blueprint.shared(), blueprint.config) for blueprint in (tied, untied)]
    return changed <= {"tie_word_embeddings"} and groups[0] != groups[1]
