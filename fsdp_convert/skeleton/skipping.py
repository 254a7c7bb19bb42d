"""Which stored tensors are left out. A name chooses what to try, and only values show that nothing is lost."""

from collections.abc import Iterable
from functools import cached_property

import torch

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.skip_reasons import SkippedTensors, SkipReason
from fsdp_convert.checkpoint.training_state import COMPUTED_BUFFER, QUANTIZER_STATE, ROUTING_BIAS, is_quantizer_state
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.messages import some
from fsdp_convert.reports import NoteKind, Notes
from fsdp_convert.skeleton.buffers import is_computed
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.optimizer import trained_tensors
from fsdp_convert.tensors.compare import is_copy, same_values
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import sample
from fsdp_convert.tensors.stored import leaves

# What is said of the tensors that only their names explain, by the note's code.
_NOTES: dict[str, tuple[NoteKind, str]] = {
    "layer-state-skipped": ("note", "a trainer's own counters or caches"),
    "quantiser-state-skipped": ("note", "the quantisers' state. The weights are not quantised"),
    "scale-skipped": (
        "warning",
        "taken for a quantiser's state by name alone. If the model's own code used them, the output differs from "
        "the trained model",
    ),
    "buffer-unchecked": ("warning", "named like buffers that the model computes, but it has none to compare them with"),
    "routing-bias-skipped": (
        "warning",
        "training added this routing bias to the experts' scores, and the model class has no place for it. Without "
        "it some tokens go to other experts, so the output differs from the trained model",
    ),
}


class _Needed(Exception):
    """The model may compute something else without the tensor, for the reason given."""


def skip_state(match: ModelMatch, skipped: SkippedTensors, notes: Notes) -> dict[str, Lazy]:
    """Decide on each tensor that has no place in the model and is named like state. Returns those to be written.

    Raises if one is needed, since the output has no place for it.
    """
    judge, kept = _Judge(match), {}
    needed: dict[str, list[str]] = {}
    noted: dict[str, list[str]] = {}
    own_modules = {name.partition(".")[0] for name in match.unexpected if not match.is_inside(name)}
    for name, tensor in match.state.items():
        # A module of the user's own goes to extra/ whole, and a layer that only the base's files hold is carried over.
        is_carried = name in match.from_base.unmatched and not match.architecture.computed([name])
        if is_carried or name.partition(".")[0] in own_modules:
            kept[name] = tensor
            continue
        try:
            reason, code = judge.verdict(name, tensor)
        except _Needed as why:
            needed.setdefault(str(why), []).append(name)
            continue
        skipped.add([tensor], reason)
        if code:
            noted.setdefault(code, []).append(name)
    if needed:
        listed = "".join(f"\n- {some(names)}: {why}" for why, names in needed.items())
        raise ModelError(
            f"{match.architecture.class_name} from {match.base.name} has no place for tensors that may change what it "
            "computes. Pass as --base the model and config that were trained, or --raw to keep all tensors under "
            f"their own names. To leave one out all the same, map it to null with --names.{listed}"
        )
    for code, names in noted.items():
        kind, text = _NOTES[code]
        notes.add(kind, code, f"left out {some(names, 2)}: {text}")
    return kept


class _Judge:
    """The evidence on one checkpoint's state. Each part is gathered only if some tensor needs it."""

    def __init__(self, match: ModelMatch) -> None:
        self.match = match

    @cached_property
    def trained(self) -> set[Lazy] | None:
        return trained_tensors(self.match.checkpoint)

    @cached_property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that the model computes when it is built, and so does not load."""
        architecture = self.match.architecture
        buffers = architecture.build(runnable=True).named_buffers(remove_duplicate=False)
        return {name: value for name, value in buffers if name not in architecture.shapes and not value.is_meta}

    @cached_property
    def stored_keys(self) -> dict[Lazy, str]:
        return {tensor: key for key, tensor in self.match.checkpoint.tensors.items()}

    @cached_property
    def weights(self) -> dict[str, list[Lazy]]:
        """The stored matrices of each module, by the module's stored name."""
        weights: dict[str, list[Lazy]] = {}
        for key, tensor in self.match.checkpoint.tensors.items():
            if len(tensor.shape) > 1 and not is_quantizer_state(key):
                weights.setdefault(key.rpartition(".")[0], []).append(tensor)
        return weights

    def verdict(self, name: str, tensor: Lazy) -> tuple[SkipReason, str | None]:
        """Why the tensor can be skipped, and the code of the note that must name it, if any."""
        if not (self.trained or set()).isdisjoint(tensor.nodes()):
            raise _Needed("trained by the optimizer")
        if name in self.match.architecture.buffers or COMPUTED_BUFFER.fullmatch(name):
            return self._buffer(name, tensor)
        if is_quantizer_state(name):
            return self._quantizer_state(name, tensor)
        if not any(tensor.read(box).any() for box in tensor.blocks()):
            return SkipReason.NO_EFFECT, None
        return SkipReason.LAYER_STATE, "routing-bias-skipped" if ROUTING_BIAS.fullmatch(name) else "layer-state-skipped"

    def _buffer(self, name: str, tensor: Lazy) -> tuple[SkipReason, str | None]:
        # Old releases computed some buffers otherwise, and the base's files then hold what training started from.
        in_base = self.match.from_base.unmatched.get(name)
        if (in_base and is_copy(tensor, in_base)) or (verdict := is_computed(name, tensor, self.buffers)):
            return SkipReason.COMPUTED, None
        if verdict is None:
            return SkipReason.LAYER_STATE, "buffer-unchecked"
        raise _Needed("not the values that the model computes from its config")

    def _quantizer_state(self, name: str, tensor: Lazy) -> tuple[SkipReason, str | None]:
        parts = QUANTIZER_STATE.fullmatch(self.stored_keys.get(tensor, name)) or QUANTIZER_STATE.fullmatch(name)
        assert parts is not None
        weights = self.weights.get(parts["module"], [])
        if parts["packed"] or any(map(holds_codes, weights)):
            if self.match.is_peft:  # an adapter is kept without its frozen weights
                return SkipReason.QUANTISED, None
            raise _Needed("part of a quantised weight. Save the model dequantised")
        # A quantiser sits on a module that has weights. A scale elsewhere is more likely the model's own.
        is_likely_state = bool(parts["observer"] or weights)
        if self.trained is None:
            if any(len(leaf.indices) > 1 for leaf in leaves([tensor])):
                raise _Needed("sharded, as FSDP shards parameters and never buffers")
            if not is_likely_state:
                raise _Needed("perhaps trained, and no optimizer state with names shows otherwise")
        is_certain = parts["observer"] or (is_likely_state and self.trained is not None)
        return SkipReason.LAYER_STATE, "quantiser-state-skipped" if is_certain else "scale-skipped"


def holds_codes(weight: Lazy) -> bool:
    """Whether a weight holds only integers or 8-bit floats, as a quantised one does even after a cast."""
    if weight.dtype not in FLOATS:
        return True
    values = sample(weight, limit=1024).float()
    roundings = (values.round(), values.to(torch.float8_e4m3fn).float(), values.to(torch.float8_e5m2).float())
    return bool(values.any()) and any(torch.equal(values, rounded) for rounded in roundings)


def skip_tied(
    architecture: Architecture, weights: dict[str, Lazy], skipped: SkippedTensors, notes: Notes
) -> tuple[Architecture, dict[str, Lazy]]:
    """Make tied tensors one object where they are equal, and untie the config where they differ."""
    weights, broken = dict(weights), []
    for first, *aliases in architecture.ties:
        for alias in (alias for alias in aliases if first in weights and alias in weights):
            if same_values(weights[first], weights[alias]):
                skipped.add({weights[alias]} - {weights[first]}, SkipReason.DUPLICATE)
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


def skip_spares(spares: Iterable[Lazy], originals: list[Lazy], skipped: SkippedTensors) -> None:
    """PEFT keeps some tensors twice. A spare one is a duplicate only if one of `originals` has its values."""
    for spare in spares:
        is_held = any(is_copy(spare, other) for other in originals if other.shape == spare.shape)
        skipped.add([spare], SkipReason.DUPLICATE if is_held else SkipReason.SPARE)


def may_be_buffer(tensor: Lazy) -> bool:
    """For a tensor that no class describes. A matrix of floats is taken for a weight."""
    return len(tensor.shape) < 2 or not tensor.dtype.is_floating_point


def check_replicas(checkpoint: Checkpoint, tensors: Iterable[Lazy], buffers: Iterable[Lazy], notes: Notes) -> None:
    """Where several ranks saved the same part of a tensor, only the first is read, so the others must equal it.

    Only `buffers` may differ, as a batch norm's statistics do, since FSDP does not synchronise those.
    """
    excused, differing = set(leaves(buffers)), []
    for tensor in leaves(tensors):
        is_ragged = tensor.name in checkpoint.contents.ragged
        if not (files := tensor.differing_replicas()) and not is_ragged:
            continue
        if tensor in excused and len(tensor.indices) == 1 and not is_ragged:
            differing.append(tensor.name)
            continue
        where = f"{files[0].name} and {files[1].name}" if files else "The ranks"
        raise CheckpointError(
            f"{where} in {checkpoint.contents.place} hold different values for the same part of {tensor.name}, and "
            "the files do not say how these join. That happens under expert parallelism, where each group of ranks "
            "has its own experts, after to_local(), and when files of two saves are mixed. Save again with the "
            "trainer's torch.distributed.checkpoint format, or copy all files from one save."
        )
    if differing:
        notes.add(
            "warning",
            "ranks-differ",
            f"{some(differing)}: not sharded, yet different on each rank; rank 0's values are used",
        )
