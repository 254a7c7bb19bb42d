"""Chunks whose bytes are not their values: zstd frames, and the moments of torchao's low-bit optimizers."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from fsdp_convert.deferred import torch
from fsdp_convert.formats.archive import Saved, ZipEntry, dense, subclass_of
from fsdp_convert.formats.damage import parsing
from fsdp_convert.storage.store import Listing, Place, Store, scatter
from fsdp_convert.tensors.boxes import row_major
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.stored import Storage

_CODES_PER_BYTE = {"OptimState8bit": 1, "OptimState4bit": 2, "OptimStateFp8": 1}
_BLOCK_NUMEL = 1 << 20


class _Spooled(Store):
    """One decoded chunk, kept on disk if it is large."""

    def __init__(self, origin: Place, blocks: Iterable[bytes | memoryview]) -> None:
        super().__init__()
        self._origin, self._lock = origin, threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(1 << 16)  # noqa: SIM115
        self._size = sum(map(self._file.write, blocks))

    def __del__(self) -> None:
        self._file.close()

    def scan(self, folder: str) -> Listing:
        return {"chunk": self._size}

    def label(self, path: str) -> str:
        return str(self._origin)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(sum(map(len, buffers)))
        scatter(data, buffers, str(self._origin))


def decompressed(place: Place, offset: int, length: int, limit: int) -> Place:
    """The contents of a zstd frame, as a file of at most `limit` bytes."""
    import zstandard

    def blocks() -> Iterator[bytes]:
        stream, step, size = zstandard.ZstdDecompressor().decompressobj(), 1 << 12, 0  # a step can grow 30,000-fold
        for at in range(offset, offset + length, 1 << 20):
            block = place.read(at, min(1 << 20, offset + length - at))
            for start in range(0, len(block), step):
                yield (plain := stream.decompress(block[start : start + step]))
                if (size := size + len(plain)) > limit:
                    raise ValueError("a chunk decompresses to far more than its tensor's size")

    return Place(_Spooled(place, blocks()), "chunk")


@dataclass(slots=True, eq=False, kw_only=True)
class _LowBitEntry(ZipEntry):
    """A storage that is computed: each code, or its entry in `table`, times the scale of its block."""

    codes: Saved
    scales: Saved
    table: Saved | None
    codes_per_byte: int

    def storage(self) -> Storage:
        with parsing(self.place):
            return Storage(Place(_Spooled(self.place, self._values()), "chunk"), 0, self.size, None)

    def _values(self) -> Iterator[memoryview]:
        scales, table = self.scales.read().reshape(-1, 1), self.table.read() if self.table else None
        blocks = self.codes.read().reshape(len(scales), -1)
        step = max(1, _BLOCK_NUMEL // blocks.shape[1])
        for codes, scale in zip(blocks.split(step), scales.split(step)):
            if self.codes_per_byte == 2:
                codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1)
            yield raw_bytes(
                ((codes.float() if table is None else table[codes.int()]) * scale).to(self.element.dtype).contiguous()
            )


def saved_tensor(value: Any) -> Saved | None:
    """A pickled tensor that is dense, or that can be read as if it were."""
    if saved := dense(value):
        return saved
    subclass = subclass_of(value)
    if subclass is None or not (codes_per_byte := _CODES_PER_BYTE.get(subclass.name)):
        return None
    codes, scales, table = (dense(subclass.fields.get(name)) for name in ("codes", "scale", "qmap"))
    numel, element = prod(subclass.shape), subclass.element
    if not codes or not scales or prod(codes.sizes) * codes_per_byte != numel:
        return None
    if codes.element.is_floating_point != (table is None):
        return None
    entry = _LowBitEntry(
        codes.entry.place,
        element,
        numel * element.itemsize,
        codes.entry.checksum,
        codes=codes,
        scales=scales,
        table=table,
        codes_per_byte=codes_per_byte,
    )
    return Saved(entry, element, 0, subclass.shape, row_major(subclass.shape))
