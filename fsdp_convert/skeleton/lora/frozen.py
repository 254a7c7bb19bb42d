"""The weights beneath an adapter: which were trained, and whether the frozen ones are the base's."""

from dataclasses import dataclass, field

import torch

from fsdp_convert.checkpoint.adapters import lora_part, plain_name
from fsdp_convert.checkpoint.checkpoint import first_elements
from fsdp_convert.libraries.transformers.conversions import shapes_of
from fsdp_convert.libraries.transformers.ties import embedding_names, with_aliases
from fsdp_convert.skeleton.fit import Fit
from fsdp_convert.skeleton.lora.stored import StoredAdapter
from fsdp_convert.tensors.lazy import Lazy

_REMOTE_SAMPLE = 8


@dataclass(frozen=True)
class Comparison:
    """The tensors that a checkpoint holds beside its adapter, set against the base."""

    travelling: set[str]  # trained, new or resized, so they go in the adapter's file
    changed: list[str] = field(default_factory=list)  # frozen, yet not the base's
    sampled: int = 0


def compare_with_base(stored: StoredAdapter, bias_mode: str) -> Comparison:
    if not stored.holds_base:
        return Comparison(set(stored.held))  # PEFT saved each for a reason
    new = _new_names(stored)
    trained = {plain_name(name) for name in stored.trained or []} & stored.held.keys()
    sample = _sample(stored.fit, stored.held.keys() - new - trained)
    changed = [name for name in sample if not _agree(stored.held[name], stored.fit.from_base.tensors[name])]
    if stored.trained is None:
        trained = _trained_biases(stored, bias_mode, changed)
    return Comparison(new | trained, [name for name in changed if name not in trained], len(sample))


def unsaved_names(stored: StoredAdapter) -> list[str]:
    """Parameters that were unfrozen by hand, which Trainer's adapter-only save leaves out."""
    saved, expected = with_aliases(stored.fit.placed.tensors, stored.fit.groups), shapes_of(stored.fit.model)
    names = (plain_name(key) for key in stored.trained or [] if not lora_part(key) and ".original_module." not in key)
    return [name for name in names if name in expected and name not in saved]


def _new_names(stored: StoredAdapter) -> set[str]:
    fit = stored.fit
    if base := with_aliases(fit.from_base.tensors, fit.groups):
        return {name for name, t in stored.held.items() if name not in base or base[name].shape != t.shape}
    return {name for name in stored.held if stored.is_resized and name in embedding_names(fit.model)}


def _trained_biases(stored: StoredAdapter, mode: str, changed: list[str]) -> set[str]:
    """With no optimizer to say so, the config shows that biases were trained, or that nothing else differs."""
    if mode == "none" and not (changed and all(name.endswith("bias") for name in changed)):
        return set()
    biases = {name for name in stored.held if name.endswith("bias")}
    adapted = {name for name in biases if name.removesuffix(".bias") in stored.modules}
    return adapted if mode != "all" and set(changed) <= adapted else biases


def _sample(fit: Fit, candidates: set[str]) -> list[str]:
    """All that the base has too. On the Hub each costs a request, so there a few biases and a few weights."""
    names = sorted(candidates & fit.from_base.tensors.keys())
    if not fit.base.hub:
        return names
    kinds = ([name for name in names if name.endswith("bias") == is_bias] for is_bias in (True, False))
    return [name for kind in kinds for name in kind[:: -(-len(kind) // _REMOTE_SAMPLE) or 1]]


def _agree(held: Lazy, base: Lazy) -> bool:
    """Whether the first values are equal, allowing for a base that was loaded in a narrower dtype."""
    if not held.numel:
        return True
    box = first_elements(held)
    ours, theirs = held.read(box), base.read(box)
    roundings = (theirs.dtype, torch.bfloat16, torch.float16) if theirs.is_floating_point() else (theirs.dtype,)
    return any(torch.equal(ours, theirs.to(dtype).to(ours.dtype)) for dtype in roundings)
