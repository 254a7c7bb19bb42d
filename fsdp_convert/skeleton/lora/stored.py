"""A PEFT checkpoint's tensors, sorted against the model: one adapter's own, its module copies, and the base's."""

from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.adapters import UNNAMED, Parts, is_tokens_only, lora_part, plain_name
from fsdp_convert.checkpoint.quantisation import packed_weight
from fsdp_convert.errors import ModelError
from fsdp_convert.formats.damage import Unsupported
from fsdp_convert.messages import some
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.skipping import holds_codes
from fsdp_convert.skeleton.weights import refuse_flat
from fsdp_convert.storage.store import parallel_map
from fsdp_convert.tensors.compare import is_copy, is_rounding_of, sample_differs
from fsdp_convert.tensors.computed import is_merged
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy

_REMOTE_TENSORS = 8  # of the biases, and of the weights
_SMALL_NUMEL = 4096  # a tensor of this size is compared whole, at the cost of a sample


@dataclass(frozen=True)
class StoredAdapter:
    """Names are those that the model has in memory, without PEFT."""

    match: ModelMatch
    name: str  # as it was called in training
    modules: dict[str, Parts]  # those with LoRA or trainable tokens
    idle: list[Lazy]  # LoRA that changes nothing, on modules that the class does not have
    was_renamed: bool  # an older transformers had other names for some of them
    copies: dict[str, Lazy]  # the tensors that the keys mark as `modules_to_save`
    held: dict[str, Lazy]  # the model's other tensors, frozen or trained, as far as they were saved
    packed: set[str]  # frozen weights that were quantised for training, for which the base's are used
    holds_base: bool  # every parameter of the model was saved
    is_resized: bool
    # What `compare_with_base` finds. A frozen tensor in neither `same` nor `changed` was only sampled, if that.
    saved_with_adapter: set[str] = field(default_factory=set)  # held tensors that were trained, added or resized
    same: set[str] = field(default_factory=set)  # frozen, and equal to the base's in every value
    changed: list[str] = field(default_factory=list)  # frozen, yet not the base's
    compared: int = 0

    @property
    def layers(self) -> dict[str, Parts]:
        """The modules with LoRA."""
        return {module: parts for module, parts in self.modules.items() if not is_tokens_only(parts)}


def read_adapter(match: ModelMatch, key: str, name: str, is_resized: bool) -> StoredAdapter:
    """`key` is the adapter's name in the checkpoint's keys, which Trainer leaves empty."""
    found, modules, idle = match.sorted, {}, list[Lazy]()
    as_stored = found.lora.get(key, {})
    current = {module: _current_name(match, module) for module in as_stored}
    for module, parts in as_stored.items():
        _check_parts(module, parts)
        if current_name := current[module]:
            modules[current_name] = parts
        elif _is_idle(parts) and any(current.values()):
            idle += parts.values()
        else:
            raise _no_such_module(match, module)
    _check_none_lost(as_stored, name, match.trained or [])
    all_copies = {name: tensor for copies in found.copies.values() for name, tensor in copies.items()}
    only_copied = _in_memory(match, {name: t for name, t in all_copies.items() if name not in found.plain})
    packed, covered = _packed_names(match), set(match.stored_weights)
    covered |= {match.architecture.memory_name(plain)[0] for plain in map(packed_weight, match.state) if plain}
    return StoredAdapter(
        match=match,
        name=name,
        modules=modules,
        idle=idle,
        was_renamed=not modules.keys() <= as_stored.keys(),
        copies=_in_memory(match, found.copies.get(UNNAMED, {}) | found.copies.get(name, {})),
        held={name: t for name, t in match.loaded.tensors.items() if name not in packed and name not in only_copied},
        packed=packed,
        holds_base=all(name in covered for name in match.architecture.parameters),
        is_resized=is_resized,
    )


def _factors(parts: Parts) -> Parts:
    return {part: t for part, t in parts.items() if part.removesuffix(".weight").endswith(("_A", "_B"))}


def _check_parts(module: str, parts: Parts) -> None:
    factors = _factors(parts)
    flat = {f"{module}.{part}": t for part, t in parts.items() if not t.numel or (part in factors and len(t.shape) < 2)}
    refuse_flat(list(flat), flat)
    if len(factors) != 2 and not is_tokens_only(parts):
        raise ModelError(f"The adapter on {module} is incomplete: only {some(parts)} was saved. Use another step.")


def _check_none_lost(saved: dict[str, Parts], name: str, trained: list[str]) -> None:
    """Without a config, what is left of an adapter would pass for a smaller one."""
    in_optimizer = {part[1] for key in trained if (part := lora_part(key)) and part[0] == name}
    if in_optimizer & saved.keys() and (lost := sorted(in_optimizer - saved.keys())):
        raise ModelError(
            f"The optimizer trained an adapter on {some(lost)}, which the checkpoint lacks. Use another step."
        )


def _current_name(match: ModelMatch, module: str) -> str | None:
    """An expert of transformers 4 keeps its old name, by which PEFT's loader fuses it with the others."""
    if plain_name(module) in match.architecture.modules:
        return module
    name, is_converted = match.architecture.memory_name(f"{module}.weight")
    if name not in match.architecture.shapes:
        return None
    return module if is_converted else name.removesuffix(".weight")


def _is_idle(parts: Parts) -> bool:
    """One factor starts at zero, and stays there in a module that the model never runs."""
    has_bias = "lora_B.bias" in parts and parts["lora_B.bias"].read().any()
    return not has_bias and any(not factor.read().any() for factor in _factors(parts).values())


def _no_such_module(match: ModelMatch, module: str) -> ModelError:
    architecture, base = match.architecture, match.base
    in_files = {architecture.memory_name(name)[0] for name in match.from_base.unmatched}
    if architecture.memory_name(f"{module}.weight")[0] in in_files:
        return ModelError(
            f"The checkpoint has trained LoRA on {module}. {base.name} holds that module, but the installed "
            f"{architecture.class_name} does not load it. Install the {architecture.library} release that training "
            "used, or use --raw to consolidate the tensors under their own names."
        )
    return ModelError(
        f"The checkpoint adapts {module}, which {architecture.class_name} from {base.name} does not have. Pass the "
        f"model that the adapter was trained on as --base.{architecture.upgrade_advice}"
    )


def _in_memory(match: ModelMatch, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    shapes = match.architecture.shapes
    named = {key if key in shapes else match.architecture.memory_name(key)[0]: t for key, t in tensors.items()}
    return {name: tensor for name, tensor in named.items() if name in shapes}


def _packed_names(match: ModelMatch) -> set[str]:
    """The weights that hold quantised codes. FSDP needs one dtype, so codes may be labelled as floats."""
    expected = match.architecture.shapes

    def is_packed(name: str, tensor: Lazy) -> bool:
        is_column = tensor.shape[1:] == (1,) and tensor.shape != expected[name]  # as bitsandbytes packs 4 bits
        is_scaled = f"{name}_scale_inv" in match.state or f"{name}_scale" in match.state
        return tensor.dtype not in FLOATS or is_column or (is_scaled and holds_codes(tensor))

    return {
        name
        for name, tensor in match.loaded.tensors.items()
        if len(expected[name]) >= 2 and name in match.architecture.parameters and is_packed(name, tensor)
    }


def compare_with_base(stored: StoredAdapter, bias_mode: str, *, whole: bool) -> StoredAdapter:
    """A sample can show that a tensor differs, but never that it is the same. `whole` compares all that is at hand."""
    if not stored.holds_base:
        return replace(stored, saved_with_adapter=set(stored.held))  # PEFT saved each for a reason
    base, new = stored.match.base_weights, _new_names(stored)
    trained = {plain_name(name) for name in stored.match.trained or []} & stored.held.keys()
    names = sorted((stored.held.keys() - new - trained) & base.keys())
    is_at_hand = stored.match.base.is_downloaded
    names = names if is_at_hand else _few(names)
    left_out = names if whole else stored.copies  # a merge leaves out the original of each trained copy
    in_full = {name for name in names if stored.held[name].numel <= _SMALL_NUMEL} | set(left_out if is_at_hand else ())
    verdicts = parallel_map(lambda name: _agree(stored.held[name], base[name], name in in_full), names)
    changed = [name for name, agrees in zip(names, verdicts) if agrees is False]
    same = {name for name, agrees in zip(names, verdicts) if agrees and name in in_full}
    if stored.match.trained is None:
        trained = _trained_biases(stored, bias_mode, changed)
    changed = [name for name in changed if name not in trained]
    return replace(stored, saved_with_adapter=new | trained, same=same, changed=changed, compared=len(names))


def unsaved_names(match: ModelMatch) -> list[str]:
    """Parameters that were unfrozen by hand, which Trainer's adapter-only save leaves out."""
    names = (plain_name(key) for key in match.trained or [] if not lora_part(key) and ".original_module." not in key)
    return [name for name in names if name in match.architecture.shapes and name not in match.stored_weights]


def _new_names(stored: StoredAdapter) -> set[str]:
    if base := stored.match.base_weights:
        return {name for name, t in stored.held.items() if name not in base or base[name].shape != t.shape}
    return {name for name in stored.held if stored.is_resized and name in stored.match.architecture.embeddings}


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
    return [name for kind in kinds for name in kind[:: -(-len(kind) // _REMOTE_TENSORS) or 1]]


def _agree(held: Lazy, base: Lazy, whole: bool) -> bool | None:
    """Whether the values are equal, allowing for a base that was loaded in a narrower dtype. None if unreadable."""
    try:
        if is_merged(base):  # training made this merge in its own arithmetic
            return is_rounding_of(held, base, whole=whole)
        return is_copy(held, base) if whole else not sample_differs(held, base)
    except Unsupported:
        return None
