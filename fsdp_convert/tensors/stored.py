"""Tensors whose values lie in files. They are read in place, and checksummed as they are read."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.storage.store import BLOCK_BYTES, Place
from fsdp_convert.tensors.boxes import Box, Indices, Shape, blocks, dot, is_row_major, reach, row_major, tiles
from fsdp_convert.tensors.dtypes import ELEMENT_TYPES, FLOATS, ElementType, empty, raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.thresholds import ZEROED_BLOCK

MAX_DIMENSIONS = 12
MAX_ELEMENTS = 1 << 48
Signature = tuple[int, int, int, Shape]  # a storage's size and checksum, and a chunk's offset and strides in it
_NEARBY = 16  # zeros in a row, for which it is worth reading the file again


def corrupt(place: Place, name: str) -> CheckpointError:
    return CheckpointError(
        f"{place} is corrupt: the bytes of {name} fail the checksum that was saved with them. "
        "Copy the file again from where it was written, or use another step."
    )


@dataclass(slots=True, eq=False)
class Storage:
    """A range of a file that has one checksum, if any. Its parts may be read in any order."""

    place: Place
    start: int
    size: int
    checksum: int | None
    passed: list[tuple[int, int, int]] = field(default_factory=list)
    verified: bool = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.place.store.read_into(self.place.path, self.start + offset, [buffer])
        if self.checksum is not None and not self.verified:
            self.passed.append((offset, len(buffer), crc32(buffer)))

    def verify(self, name: str) -> None:
        """Combine the checksums of the parts that were read, read the rest, and compare with the saved checksum."""
        if self.checksum is None or self.verified:
            return
        passed, self.passed = self.passed, []
        at = total = 0
        for offset, length, checksum in [*sorted(passed, key=lambda part: (part[0], -part[1])), (self.size, 0, 0)]:
            while at < offset:
                block = self.place.read(self.start + at, min(offset - at, self.place.store.block_bytes))
                total, at = crc32(block, total), at + len(block)
            if offset == at:
                total, at = crc32_combine(total, checksum, length), at + length
        if total != self.checksum:
            raise corrupt(self.place, name)
        self.verified = True


class Extent(NamedTuple):
    """How a chunk's elements lie in their storage."""

    storage: Storage
    offset: int
    strides: Shape


class Chunks:
    """Where the chunks of one tensor are, by their position in the file format's own list."""

    block_bytes = BLOCK_BYTES

    def file(self, index: int) -> Place:
        raise NotImplementedError

    def locate(self, index: int, sizes: Shape) -> Extent:
        raise NotImplementedError

    def byte_range(self, index: int, sizes: Shape) -> tuple[int, int]:
        """The offset and length of what is read from the chunk's file for it."""
        storage = self.locate(index, sizes).storage
        return storage.start, storage.size

    def signature(self, index: int, sizes: Shape) -> Signature | None:
        """Chunks with equal signatures have equal values. None if the format has no checksums."""
        storage, offset, strides = self.locate(index, sizes)
        return None if storage.checksum is None else (storage.size, storage.checksum, offset, strides)

    def read_whole(self, indices: Indices, sizes: Shape, buffer: memoryview) -> int:
        """Read and verify whole chunks of one shape, end to end, if the format has a shortcut for that.

        Returns how many of the first chunks were read. The caller reads the next one through `locate`.
        """
        return 0

    def read_with_torch(self, tensor: Stored) -> torch.Tensor | None:
        """The tensor as the format's own library reads it, if one does so safely and correctly."""
        return None


class _Tiling(NamedTuple):
    """A tensor's distinct, non-empty chunks, sorted by their starts."""

    indices: Indices  # each chunk's position in the file format's own list
    starts: Indices
    sizes: Indices
    replicas: Indices  # a row for each other piece with a chunk's box: that chunk, and the piece's position
    is_exact: bool  # they cover every element once
    by_rows: bool  # each holds whole rows


@lru_cache(maxsize=256)
def _tiling(shape: Shape, count: int, listed: bytes) -> _Tiling:
    """Cached, because a model's layers are cut alike: they then share one tiling, in memory and in a pickle."""
    boxes = np.frombuffer(listed, dtype=np.int64).reshape(count, 2 * len(shape))
    order = np.lexsort(boxes.T[::-1]) if shape else np.arange(count)
    order = order[(boxes[order, len(shape) :] != 0).all(axis=1)]
    is_first = np.ones(len(order), dtype=bool)
    is_first[1:] = (boxes[order[1:]] != boxes[order[:-1]]).any(axis=1)
    replicas = np.stack([np.cumsum(is_first) - 1, order], axis=1)[~is_first]
    order = order[is_first]
    starts, sizes = boxes[order, : len(shape)], boxes[order, len(shape) :]
    by_rows = bool(shape) and bool((sizes[:, 1:] == shape[1:]).all())
    return _Tiling(order, starts, sizes, replicas, tiles(shape, starts, sizes), by_rows)


class Unreadable(Lazy):
    """A tensor that its checkpoint lists, but describes unsoundly. Only a job that needs it fails."""

    def __init__(self, error: CheckpointError) -> None:
        self.error, self.shape, self.element = error, (), ELEMENT_TYPES["uint8"]

    def fill(self, box: Box, out: torch.Tensor) -> None:
        raise self.error


class Stored(Lazy):
    """A tensor whose values lie in files, as chunks that are numbered in the order of `boxes()`.

    A read touches only the bytes that it asks for, so a few rows are cheap to sample. `release` finishes the
    checksums of the chunks that were read in part, and a caller that only samples does not call it.
    """

    refuses_zeroed_blocks = False  # a job that checks its source turns this on

    def __init__(
        self, name: str, shape: Shape, element: ElementType, starts: Any, sizes: Any, chunks: Chunks, where: Place
    ) -> None:
        """The boxes must tile the tensor. Of pieces with one box only the first is read: see `differing_replicas`."""
        if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0 or prod(n or 1 for n in shape) > MAX_ELEMENTS:
            raise CheckpointError(f"{where} is damaged: {name} has the impossible shape {list(shape)[:16]}.")
        self.name, self.shape, self.element, self.chunks = name, shape, element, chunks
        self.store = where.store
        sides = [np.asarray(side, dtype=np.int64).reshape(len(side), len(shape)) for side in (starts, sizes)]
        tiling = _tiling(shape, len(starts), np.concatenate(sides, axis=1).tobytes())
        self.indices, self.starts, self.sizes, self._replicas, is_exact, self._by_rows = tiling
        if not is_exact:
            held = sum(prod(size) for size in self.sizes.tolist())
            boxes = [(*start, *size) if prod(size) else None for start, size in zip(*(s.tolist() for s in sides))]
            repeated = [box for box, count in Counter(filter(None, boxes)).most_common(1) if count > 1]
            twins = dict.fromkeys(chunks.file(index).name for index, box in enumerate(boxes) if box in repeated)
            copied = f" {some(twins)} hold the same part, as if one was copied over another." if len(twins) > 1 else ""
            raise CheckpointError(
                f"{where} is incomplete or damaged: the shards of {name} {list(shape)} leave gaps or overlap "
                f"(they hold {held:,} of its {self.numel:,} elements).{copied} Check that every rank's files are here, "
                "and that they all come from one save."
            )
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._opened: dict[int, Extent] = {}
        self._whole: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_lock", "_opened", "_whole")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    @property
    def block_numel(self) -> int:
        return self.chunks.block_bytes // max(4, self.element.itemsize)

    @property
    def cuts(self) -> Sequence[int]:
        return self.starts[:, 0].tolist() if self.shape else ()

    def boxes(self) -> list[Box]:
        return [Box(tuple(start), tuple(size)) for start, size in zip(self.starts.tolist(), self.sizes.tolist())]

    def file(self, chunk: int) -> Place:
        """The file that holds a chunk. Nothing is read."""
        return self.chunks.file(int(self.indices[chunk]))

    def byte_range(self, chunk: int) -> tuple[int, int]:
        return self.chunks.byte_range(int(self.indices[chunk]), tuple(self.sizes[chunk].tolist()))

    def checksum(self, chunk: int) -> int | None:
        """The CRC-32 that was saved with a chunk's storage, if the format has one. Only headers are read."""
        return self._locate(chunk).storage.checksum

    def _locate(self, chunk: int) -> Extent:
        return self.chunks.locate(int(self.indices[chunk]), tuple(self.sizes[chunk].tolist()))

    def extent(self, chunk: int) -> Extent:
        if (extent := self._opened.get(chunk)) is None:
            extent = self._locate(chunk)
            with self._lock:
                extent = self._opened.setdefault(chunk, extent)
        return extent

    def signature(self) -> list[Any] | None:
        """The chunks' layout and checksums, if they have any. Tensors with equal signatures have equal values."""
        boxes = self.boxes()
        signatures = [self.chunks.signature(index, box.sizes) for index, box in zip(self.indices.tolist(), boxes)]
        return None if None in signatures else [self.element, *boxes, *signatures]

    def differing_replicas(self) -> tuple[Place, Place] | None:
        """Two files that hold different values for one box. Data is read only where checksums do not show equality."""
        for chunk, other in self._replicas.tolist():
            first, sizes = int(self.indices[chunk]), tuple(self.sizes[chunk].tolist())
            signature = self.chunks.signature(first, sizes)
            if signature is not None and signature == self.chunks.signature(other, sizes):
                continue
            extents = [self.chunks.locate(index, sizes) for index in (first, other)]
            for box in blocks(sizes, self.block_numel):
                pair = [empty(box.sizes, self.dtype) for _ in extents]
                for extent, out in zip(extents, pair):
                    self._read(extent, box, out)
                if raw_bytes(pair[0]).tobytes() != raw_bytes(pair[1]).tobytes():
                    return self.chunks.file(first), self.chunks.file(other)
        return None

    def fill(self, box: Box, out: torch.Tensor) -> None:
        direct = out.dtype == self.dtype and out.is_cpu and out.is_contiguous()
        block = out if direct else empty(box.sizes, self.dtype)
        if self._by_rows and box.sizes[1:] == self.shape[1:]:
            self._fill_rows(box, block)
        else:
            low = np.array(box.starts, dtype=np.int64)
            touched = ((self.starts < low + box.sizes) & (self.starts + self.sizes > low)).all(axis=1)
            for chunk in np.flatnonzero(touched).tolist():
                self._fill_from(chunk, box, block)
        if not direct:
            out.copy_(block)

    def _fill_rows(self, box: Box, block: torch.Tensor) -> None:
        """Read whole rows. A block can hold hundreds of chunks, so this avoids a tensor operation for each."""
        top, bottom, rest = box.starts[0], box.starts[0] + box.sizes[0], self.shape[1:]
        first, last = np.searchsorted(self.starts[:, 0], (top + 1, bottom)).tolist()
        chunk, memory, width = first - 1, raw_bytes(block), prod(rest) * self.element.itemsize
        starts, sizes = self.starts[chunk:last, 0].tolist(), self.sizes[chunk:last, 0].tolist()
        for (rows, is_inside), run in groupby(zip(sizes, (top <= row <= bottom - n for row, n in zip(starts, sizes)))):
            end = chunk + len(list(run))
            while chunk < end:
                if is_inside:
                    at = (int(self.starts[chunk, 0]) - top) * width
                    count = self.chunks.read_whole(self.indices[chunk:end], (rows, *rest), memory[at:])
                    self._whole.update(range(chunk, chunk + count))
                    chunk += count
                if chunk < end:
                    self._fill_from(chunk, box, block)
                    chunk += 1

    def _fill_from(self, chunk: int, box: Box, block: torch.Tensor) -> None:
        stored = Box(tuple(self.starts[chunk].tolist()), tuple(self.sizes[chunk].tolist()))
        part = stored.overlap(box)
        self._read(self.extent(chunk), part.within(stored.starts), block[part.within(box.starts).slices])

    def _read(self, extent: Extent, box: Box, out: torch.Tensor) -> None:
        _, offset, strides = extent
        start, span = (offset + dot(box.starts, strides)) * self.element.itemsize, reach(box.sizes, strides)
        if is_row_major(box.sizes, strides) and out.is_contiguous():
            self._read_bytes(extent, start, raw_bytes(out))
        elif span <= self.block_numel:
            flat = empty((span,), self.dtype)
            self._read_bytes(extent, start, raw_bytes(flat))
            out.copy_(flat.as_strided(box.sizes, strides))
        else:
            dim = max((dim for dim, size in enumerate(box.sizes) if size > 1), key=lambda dim: strides[dim])
            step = min(max(1, self.block_numel // strides[dim]), box.sizes[dim] - 1)
            for at in range(0, box.sizes[dim], step):
                size = min(step, box.sizes[dim] - at)
                self._read(extent, box.along(dim, box.starts[dim] + at, size), out.narrow(dim, at, size))

    def _read_bytes(self, extent: Extent, start: int, buffer: memoryview) -> None:
        (storage, offset, strides), itemsize = extent, self.element.itemsize
        storage.read_into(start, buffer)
        if self.refuses_zeroed_blocks and storage.checksum is None and self.dtype in FLOATS:
            row_bytes = max(strides[-2:]) * itemsize if len(strides) > 1 else storage.size
            rows = range(storage.start + offset * itemsize, storage.start + storage.size + 1, max(1, row_bytes))
            if (at := find_zeroed_block(storage.place, storage.start + start, buffer, itemsize, rows)) is not None:
                raise CheckpointError(
                    f"{storage.place} is damaged: whole disk blocks from byte {at:,} are zero, within {self.name}, as "
                    "after a crash or a full disk. Copy the file again from where it was written, or use another "
                    "step. If the zeros are meant, pass --skip-check zeroed-blocks."
                )

    def release(self) -> Counter[str]:
        with self._lock:
            opened, whole, self._opened, self._whole = self._opened, self._whole, {}, set()
        counts = Counter(checksummed=len(whole))
        for extent in (extent for chunk, extent in opened.items() if chunk not in whole):
            extent.storage.verify(self.name)
            counts["unchecked" if extent.storage.checksum is None else "checksummed"] += 1
        return counts


def leaves(tensors: Iterable[Lazy]) -> list[Stored]:
    """The stored tensors that these are computed from, once each."""
    return list(dict.fromkeys(node for tensor in tensors for node in tensor.nodes() if isinstance(node, Stored)))


def plain_extent(place: Place, start: int, sizes: Shape, element: ElementType) -> Extent:
    return Extent(Storage(place, start, prod(sizes) * element.itemsize, None), 0, row_major(sizes))


def find_zeroed_block(file: Place, start: int, data: memoryview, itemsize: int, rows: range) -> int | None:
    """The offset of a zeroed block with an edge in `data`, which was read at `start`. `rows` are the rows' offsets."""
    values, step = np.frombuffer(data, f"u{itemsize}"), ZEROED_BLOCK // itemsize
    first = -start % ZEROED_BLOCK // itemsize or step
    is_edge = (values[first - 1 : -1 : step] == 0) != (values[first::step] == 0)
    for at in (first + step * np.flatnonzero(is_edge)).tolist():
        edge, is_start = start + at * itemsize, not values[at]
        nearby = values[at : at + _NEARBY] if is_start else values[max(0, at - _NEARBY) : at]
        if nearby.any():
            continue
        length = _count_zeros(file, edge, is_start) // itemsize * itemsize
        end = edge + length if is_start else edge - length
        is_whole = length % ZEROED_BLOCK == 0 or (end == file.size and length >= _NEARBY * itemsize)
        is_pruned = (edge in rows and end in rows) if length > rows.step else (edge in rows or end in rows)
        if is_whole and not is_pruned:
            return min(edge, end)
    return None


def _count_zeros(file: Place, edge: int, is_start: bool) -> int:
    """How many zero bytes lie after `edge`, or before it."""
    count, room = 0, file.size - edge if is_start else edge
    while size := min(room - count, max(2 * ZEROED_BLOCK, min(count, BLOCK_BYTES))):
        data = file.read(edge + count, size) if is_start else file.read(edge - count - size, size)[::-1]
        rest = len(data.lstrip(b"\0"))
        count += size - rest
        if rest:
            break
    return count
