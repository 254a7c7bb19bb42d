"""Tied tensors: keeping them one, and what follows when training broke the tie."""

from fsdp_convert.checkpoint.fates import Fates, Reason
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import same_values


def settle_ties(
    architecture: Architecture, weights: dict[str, Lazy], fates: Fates, notes: Notes
) -> tuple[Architecture, dict[str, Lazy]]:
    """Make equal aliases one object, and untie the config where they differ."""
    weights, broken = dict(weights), []
    for first, *aliases in architecture.ties:
        for alias in (alias for alias in aliases if first in weights and alias in weights):
            if same_values(weights[first], weights[alias]):
                fates.add({weights[alias]} - {weights[first]}, Reason.DUPLICATE)
                weights[alias] = weights[first]
            else:
                broken.append(f"{alias} differs from {first}")
    if not broken:
        return architecture, weights
    if untied := architecture.untied():
        notes.add("correction", "untied", f"tie_word_embeddings true -> false ({broken[0]})")
        return untied, weights
    notes.add(
        "warning",
        "tie-broken",
        f"{broken[0]}, so both are written. tie_word_embeddings stays as it is, because it also changes how this "
        "model computes: transformers 5 keeps the two apart, but other software may tie them again",
    )
    return architecture, weights
