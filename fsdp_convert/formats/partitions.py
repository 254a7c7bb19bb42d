"""Tensors that are cut out of a flat group of parameters, of which each rank saved a partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Saved
from fsdp_convert.formats.damage import COPY_AGAIN
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box, Indices, Shape, dot, is_row_major, row_major, runs
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Chunks, Extent, Stored


class _Partition(Lazy):
    """One rank's part of a flat group, which has one checksum for all the tensors in it.

    It is a source of each of them, so the engine releases it after the last, when little or nothing is left to read.
    """

    def __init__(self, saved: Saved, label: str) -> None:
        self.saved, self.label, self.shape, self.element = saved, label, (), saved.element

    def fill(self, box: Box, out: torch.Tensor) -> None:
        raise NotImplementedError

    def release(self) -> Counter[str]:
        self.saved.entry.storage().verify(self.label)
        return Counter(["unchecked" if self.saved.entry.checksum is None else "checksummed"])


class _Partitioned(Stored):
    def release(self) -> Counter[str]:
        """Its partitions finish the checksums."""
        with self._lock:
            self._opened = {}
        return Counter()


@dataclass
class _FlatChunks(Chunks):
    """Element i of a tensor lies in partition `(shift + i) // share`, at `skip` plus the remainder."""

    partitions: list[_Partition]
    strides: Shape
    starts: Indices
    share: int
    shift: int
    skip: int

    def _find(self, index: int) -> tuple[Saved, int]:
        rank, offset = divmod(self.shift + dot(self.starts[index].tolist(), self.strides), self.share)
        return self.partitions[rank].saved, self.skip + offset

    def file(self, index: int) -> Place:
        return self._find(index)[0].entry.place

    def locate(self, index: int, sizes: Shape) -> Extent:
        saved, offset = self._find(index)
        return Extent(saved.entry.storage(), saved.offset + offset, self.strides)

    def byte_range(self, index: int, sizes: Shape) -> tuple[int, int]:
        (storage, offset, _), itemsize = self.locate(index, sizes), self.partitions[0].element.itemsize
        return storage.start + offset * itemsize, prod(sizes) * itemsize


@lru_cache(maxsize=256)
def _boxes(shape: Shape, first: int, share: int) -> tuple[Indices, Indices]:
    """The starts and sizes of a tensor's chunks, if it is cut after `first` elements and then after every `share`."""
    edges = [0, *range(first, prod(shape), share), prod(shape)]
    boxes = [box for start, stop in pairwise(edges) for box in runs(shape, start, stop)]
    sides = np.array(boxes, dtype=np.int64).reshape(len(boxes), 2, len(shape))
    return sides[:, 0], sides[:, 1]


class FlatGroup(NamedTuple):
    """Parameters that DeepSpeed stores as one flat tensor: a parameter group, or at stage 3 a sub-group of one."""

    shapes: dict[str, Shape]
    # Below stage 3, each rank has one range of the whole group, and this is the padding after each parameter.
    # At stage 3, each rank has an equal share of every parameter, and this is None.
    gaps: Sequence[int] | None = None

    def cut(self, parts: Sequence[Saved], label: str) -> dict[str, Lazy]:
        """Each parameter, from every rank's partition. Errors call a partition by `label`."""
        numels, ranks = [prod(shape) for shape in self.shapes.values()], len(parts)
        if self.gaps is None:
            lengths = [-(-numel // ranks) for numel in numels]
            size = sum(lengths)
            needed = [size] * ranks
        else:
            lengths = [numel + gap for numel, gap in zip(numels, self.gaps, strict=True)]
            total = sum(lengths)
            size = -(-total // (2 * ranks)) * 2  # the padding that makes the partitions even is not always saved
            needed = [min(size, total - rank * size) for rank in range(ranks)]
        for part, least in zip(parts, needed):
            is_alike = part.element == parts[0].element and is_row_major(part.sizes, part.strides)
            if not (is_alike and least <= prod(part.sizes) <= size):
                raise CheckpointError(
                    f"{part.entry.place} holds {prod(part.sizes):,} values of {label}, which do not fit a partition of "
                    f"{size:,}, so it is another rank's file or another run's. {COPY_AGAIN}"
                )
        partitions = [_Partition(part, label) for part in parts]
        tensors: dict[str, Lazy] = {}
        at = 0
        for (name, shape), length in zip(self.shapes.items(), lengths):
            share, shift, skip = (length, 0, at) if self.gaps is None else (size, at, 0)
            tensors[name] = _tensor(name, shape, partitions, max(1, share), shift, skip)
            at += length
        return tensors


def _tensor(name: str, shape: Shape, partitions: list[_Partition], share: int, shift: int, skip: int) -> Stored:
    numel, first = prod(shape), partitions[0].saved
    starts, sizes = _boxes(shape, min(share - shift % share, numel), share)
    chunks = _FlatChunks(partitions, row_major(shape), starts, share, shift, skip)
    chunks.block_bytes = first.entry.place.store.block_bytes
    tensor = _Partitioned(name, shape, first.element, starts, sizes, chunks, first.entry.place.parent)
    tensor.sources = tuple(partitions[shift // share : -(-(shift + numel) // share)])
    return tensor
