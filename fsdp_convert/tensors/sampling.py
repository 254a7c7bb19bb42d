"""Which few values of a tensor or a checkpoint to look at. A sample can show a difference, but never equality."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar
from zlib import crc32

from fsdp_convert.deferred import torch
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

SAMPLE_NUMEL = 16_384  # the correlation of this many unrelated values is about 0.01
_MOST_CHUNKS = 100_000  # that are looked up in search of files, since some files hold no weights


def sample_box(box: Box, limit: int = SAMPLE_NUMEL) -> Box:
    """At most `limit` elements from the start of a box, in whole rows where they fit, so that one read gets them."""
    sizes = []
    for size in reversed(box.sizes):
        sizes.append(min(size, max(1, limit)))
        limit //= max(1, size)
    return Box(box.starts, tuple(reversed(sizes)))


def sample(tensor: Lazy, box: Box | None = None, limit: int = SAMPLE_NUMEL) -> torch.Tensor:
    """The first values of a box, or of the whole tensor, as a flat float64 tensor."""
    return tensor.read(sample_box(Box.whole(tensor.shape) if box is None else box, limit), torch.float64).flatten()


def spread_boxes(box: Box, count: int, limit: int, phase: float = 0.5) -> list[Box]:
    """Up to `count` disjoint samples, evenly spaced down the same columns of a box. `phase`, below 1, shifts them."""
    sizes = sample_box(box, limit).sizes
    if len(sizes) > 1:
        box = box.along(len(sizes) - 1, box.starts[-1] + int(phase * (box.sizes[-1] - sizes[-1])), sizes[-1])
    grid = [whole // size for whole, size in zip(box.sizes, sizes)]
    count, found = min(count, math.prod(grid)), []
    for number in range(count):
        cell, starts = int((number + phase) / count * math.prod(grid)), list(box.starts)
        for dim in reversed(range(len(sizes))):
            cell, position = divmod(cell, grid[dim])
            starts[dim] += position * sizes[dim]
        found.append(Box(tuple(starts), sizes))
    return found


def standardized(rows: torch.Tensor) -> torch.Tensor:
    """Each row less its mean and of length 1, so that a dot product is a correlation. NaN counts for nothing."""
    return torch.nn.functional.normalize((rows - rows.nanmean(dim=-1, keepdim=True)).nan_to_num(), dim=-1)


def cosine(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """The correlation of two samples. None where one is constant or not finite, and so says nothing."""
    says_something = all(values.isfinite().all() and (values != values[:1]).any() for values in (first, second))
    return float(standardized(first) @ standardized(second)) if says_something else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def tensor_kind(name: str) -> str:
    """A tensor's name without its layer and expert numbers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def fixed_random(name: str) -> float:
    """A number below 1 that depends only on the name, so that every run takes the same sample."""
    return crc32(name.encode(errors="replace")) / 2**32


def varied_order(tensors: Iterable[Stored]) -> list[Stored]:
    """One tensor of each kind, the smallest matrix first, then a second of each kind, and so on.

    Layers come in a fixed shuffled order, so that every stage of a pipeline-parallel run appears early.
    """
    seen: Counter[str] = Counter()

    def rank(tensor: Stored) -> tuple[int, bool, int]:
        seen[kind := tensor_kind(tensor.name)] += 1
        return seen[kind], len(tensor.shape) < 2, tensor.numel

    return sorted(sorted(tensors, key=lambda tensor: fixed_random(tensor.name)), key=rank)


class FileQuota:
    """Chooses tensors until each shard file has a chunk in `quota` of them, or needs no more."""

    def __init__(self, file_count: int, quota: int) -> None:
        self.done: set[Place] = set()
        self._file_count, self._quota, self._looked_up = file_count, quota, 0
        self._counts: Counter[Place] = Counter()

    def takes(self, tensor: Stored) -> bool:
        if len(self.done) >= self._file_count or self._looked_up > _MOST_CHUNKS:
            return False
        self._looked_up += len(tensor.cuts)
        wanted = {tensor.file(chunk) for chunk in range(len(tensor.cuts))} - self.done
        self._counts.update(wanted)
        self.done.update(file for file in wanted if self._counts[file] == self._quota)
        return bool(wanted)
