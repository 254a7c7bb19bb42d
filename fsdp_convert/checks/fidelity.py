"""How much of the fine-tune the written files keep, measured on a sample of their weights."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch

from fsdp_convert.checks.output import WrittenModel
from fsdp_convert.checks.sample import BaseSample
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.reports import Fidelity
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import parallel_map
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.computed import is_merged
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy, main_dtype
from fsdp_convert.tensors.sampling import fixed_random, grouped, spread_boxes, tensor_kind
from fsdp_convert.tensors.stored import Stored

_WINDOWS, _REMOTE_WINDOWS = 512, 64  # of the base's sample, that are looked up in the output
_MERGED_TENSORS, _BOXES, _BOX_NUMEL = 32, 4, 8192  # few tensors, since DoRA reads all of one for any box of it


class _Patch(NamedTuple):
    """The same few values of one weight: before training, after it, and in the output."""

    name: str
    start: torch.Tensor
    exact: torch.Tensor
    written: torch.Tensor


def measure_update(expected: Skeleton, output: WrittenModel, sample: BaseSample) -> Fidelity:
    """The written change's projection on training's change. It is unknown without a base, or if nothing moved."""
    if expected.adapter:
        return _of_adapter(expected, output)
    written, is_local = output.spec.weights, bool(output.folder.local and expected.checkpoint.place.local)
    if starts := _starts_of_merge(expected):
        return _projection(list(_merge_patches(starts, expected.weights, written, waits=not is_local)), starts)
    weights = {pair.name: pair.trained for pairs in sample.pairs.values() for pair in pairs}
    kinds = grouped(sample.windows, lambda window: tensor_kind(window.name)).values()
    each = max(1, (_WINDOWS if is_local else _REMOTE_WINDOWS) // max(1, len(kinds)))
    windows = [window for same in kinds for window in same[:: math.ceil(len(same) / each)]]
    found, exact = (sample.values_in(side, windows, waits=not is_local) for side in (written, expected.weights))
    return _projection([_Patch(w.name, w.base.flatten(), exact[w], found[w]) for w in windows], weights)


def _of_adapter(expected: Skeleton, output: WrittenModel) -> Fidelity:
    """An adapter is the change itself, so a copy keeps all of it. What a narrower one keeps is not measured."""
    stored, written = (main_dtype(spec.adapter_tensors.values()) for spec in (expected.spec, output.spec))
    is_copy = written in (stored, torch.float32)
    return Fidelity(update_kept=1.0, margin=0.0) if is_copy and expected.base.tensors else Fidelity()


def _starts_of_merge(expected: Skeleton) -> dict[str, Lazy]:
    """The weights that a merge, or an average of merges, started from and changed. Empty for any other model."""
    if not expected.unmerged and not (len(expected.sources) > 1 and any(map(is_merged, expected.weights.values()))):
        return {}
    # PiSSA and OLoRA move a part of each weight into the adapter, which is no change that training made.
    if expected.unmerged and not expected.notes.has("initialiser-changed-base"):
        before = expected.unmerged.weights
    else:
        before = with_aliases(expected.from_base.tensors, expected.architecture.declared_ties)
    names = {tensor: name for name, tensor in expected.weights.items() if name in before}  # a tied weight counts once
    return {
        name: before[name]
        for tensor, name in names.items()
        if tensor is not before[name] and tensor.shape == before[name].shape and tensor.dtype in FLOATS and tensor.numel
    }


def _merge_patches(
    starts: dict[str, Lazy], exact: dict[str, Lazy], written: dict[str, Lazy], *, waits: bool
) -> Iterator[_Patch]:
    """An adapter's checkpoint need hold no matrix of the base's, but a merge reads the whole base in any case."""
    kinds = grouped(sorted(starts, key=fixed_random), tensor_kind).values()
    names = [name for one_of_each in zip_longest(*kinds) for name in one_of_each if name]
    for name in names[: max(_MERGED_TENSORS, len(kinds))]:
        boxes = spread_boxes(Box.whole(starts[name].shape), _BOXES, _BOX_NUMEL, fixed_random(name[::-1]))
        found, start, merged = (  # the output first, since it waits for the writer
            parallel_map(partial(side[name].read, dtype=torch.float32), boxes, waits=waits)
            for side in (written, starts, exact)
        )
        yield from (_Patch(name, *values) for values in zip(start, merged, found))
        for node in exact[name].nodes():
            if not isinstance(node, Stored):  # releasing one would read the rest of its chunks
                node.release()


def _projection(patches: list[_Patch], weights: dict[str, Lazy]) -> Fidelity:
    """Each patch stands for its share of all the `weights` of its kind. The margin comes from how they scatter."""
    whole, sampled = Counter[str](), Counter[str]()
    for name, tensor in weights.items():
        whole[tensor_kind(name)] += tensor.numel
    for patch in patches:
        sampled[tensor_kind(patch.name)] += patch.start.numel()
    kept, moved = [], []
    for name, start, exact, written in patches:
        update, share = (exact - start).double(), whole[tensor_kind(name)] / sampled[tensor_kind(name)]
        kept.append(share * float(((written - start) * update).nansum()))
        moved.append(share * float(update.square().nansum()))
    if not 0 < sum(moved) < math.inf:
        return Fidelity()
    ratio = sum(kept) / sum(moved)
    error = math.hypot(*(part - ratio * total for part, total in zip(kept, moved))) / sum(moved)
    return Fidelity(update_kept=round(ratio, 3), margin=round(2 * error, 3))
