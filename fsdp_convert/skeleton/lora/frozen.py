"""The base model's tensors in a PEFT checkpoint: which were trained, and whether the frozen ones are the base's."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fsdp_convert.checkpoint.adapters import lora_part, plain_name
from fsdp_convert.checkpoint.formats.damage import Unsupported
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.skeleton.lora.stored import StoredAdapter
from fsdp_convert.tensors.compare import is_copy, sample_differs
from fsdp_convert.tensors.lazy import Lazy

_REMOTE_SAMPLE = 8
_SAMPLE = 4096
_THREADS = 4


def compare_with_base(stored: StoredAdapter, bias_mode: str, *, whole: bool) -> StoredAdapter:
    """A sample can show that a tensor differs, but never that it is the same. `whole` compares all that is at hand."""
    if not stored.holds_base:
        return replace(stored, saved_with_adapter=set(stored.held))  # PEFT saved each for a reason
    base = with_aliases(stored.fit.from_base.tensors, stored.fit.architecture.ties)
    new = _new_names(stored, base)
    trained = {plain_name(name) for name in stored.trained or []} & stored.held.keys()
    names = sorted((stored.held.keys() - new - trained) & base.keys())
    is_at_hand = stored.fit.base.is_downloaded
    names = names if is_at_hand else _few(names)
    in_full = {name for name in names if (whole and is_at_hand) or stored.held[name].numel <= _SAMPLE}
    with ThreadPoolExecutor(_THREADS) as pool:
        verdicts = list(pool.map(lambda name: _agree(stored.held[name], base[name], name in in_full), names))
    changed = [name for name, agrees in zip(names, verdicts) if agrees is False]
    same = {name for name, agrees in zip(names, verdicts) if agrees and name in in_full}
    if stored.trained is None:
        trained = _trained_biases(stored, bias_mode, changed)
    changed = [name for name in changed if name not in trained]
    return replace(stored, saved_with_adapter=new | trained, same=same, changed=changed, compared=len(names))


def unsaved_names(stored: StoredAdapter) -> list[str]:
    """Parameters that were unfrozen by hand, which Trainer's adapter-only save leaves out."""
    saved, expected = (
        with_aliases(stored.fit.placed.tensors, stored.fit.architecture.ties),
        stored.fit.architecture.shapes,
    )
    names = (plain_name(key) for key in stored.trained or [] if not lora_part(key) and ".original_module." not in key)
    return [name for name in names if name in expected and name not in saved]


def _new_names(stored: StoredAdapter, base: dict[str, Lazy]) -> set[str]:
    if base:
        return {name for name, t in stored.held.items() if name not in base or base[name].shape != t.shape}
    return {name for name in stored.held if stored.is_resized and name in stored.fit.architecture.embeddings}


def _trained_biases(stored: StoredAdapter, mode: str, changed: list[str]) -> set[str]:
    """With no optimizer to say so, the config shows that biases were trained, or that nothing else differs."""
    if mode == "none" and not (changed and all(name.endswith("bias") for name in changed)):
        return set()
    biases = {name for name in stored.held if name.endswith("bias")}
    adapted = {name for name in biases if name.removesuffix(".bias") in stored.modules}
    return adapted if mode != "all" and set(changed) <= adapted else biases


def _few(names: list[str]) -> list[str]:
    """On the Hub each tensor costs a request, so take a few biases and a few weights."""
    kinds = ([name for name in names if name.endswith("bias") == is_bias] for is_bias in (True, False))
    return [name for kind in kinds for name in kind[:: -(-len(kind) // _REMOTE_SAMPLE) or 1]]


def _agree(held: Lazy, base: Lazy, whole: bool) -> bool | None:
    """Whether the values are equal, allowing for a base that was loaded in a narrower dtype. None if unreadable."""
    try:
        return is_copy(held, base) if whole else not sample_differs(held, base)
    except Unsupported:
        return None
