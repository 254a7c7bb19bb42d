"""Laying a nested state dict out as a `torch.save` zip, so that it can be written in a stream."""

import io
import itertools
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from fsdp_convert.errors import ModelError
from fsdp_convert.plan.plan import Entry, TensorFile
from fsdp_convert.tensors.boxes import row_major
from fsdp_convert.tensors.lazy import InMemory, Lazy

_ALIGNMENT = 64  # as torch's own writer has it, for `mmap=True`
_IN_ZIP64 = 0xFFFFFFFF
_VERSION = 45  # of the zip format, the first with 64-bit sizes


class _Member(NamedTuple):
    name: bytes
    header: int
    start: int
    size: int
    data: bytes | None  # None for a tensor


@dataclass(frozen=True)
class _Storage:
    key: int
    tensor: Lazy
    kind: type  # such as torch.FloatStorage


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[_Storage] = []

    def reducer_override(self, value: Any) -> Any:
        value = InMemory(value) if isinstance(value, torch.Tensor) else value
        if not isinstance(value, Lazy):
            return NotImplemented
        if not (storage_name := value.element.storage_name):
            raise ModelError(f"A tensor is {value.dtype}, which cannot be written for resuming.")
        self.storages.append(_Storage(len(self.storages), value, getattr(torch, storage_name)))
        layout: tuple[Any, ...] = (0, value.shape, row_major(value.shape), False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, (self.storages[-1], *layout)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        return "storage", value.kind, str(value.key), "cpu", value.tensor.numel


@dataclass(frozen=True)
class TorchFile(TensorFile):
    """One archive, or several end to end as in a DCP shard."""

    archives: tuple[tuple[int, tuple[_Member, ...]], ...]  # each with its offset, from which its members count

    def headers(self, checksums: Sequence[int]) -> list[tuple[int, bytes]]:
        remaining = iter(checksums)
        return [(start + at, data) for start, members in self.archives for at, data in _frame(members, remaining)]


def _frame(members: Sequence[_Member], remaining: Iterator[int]) -> list[tuple[int, bytes]]:
    pieces, listing = [], []
    for name, header, start, size, data in members:
        fields = struct.pack(
            "<5H3I", _VERSION, 0, 0, 0, 33, next(remaining) if data is None else crc32(data), _IN_ZIP64, _IN_ZIP64
        )
        padding = start - header - 54 - len(name)
        extra = struct.pack("<2H2Q", 1, 16, size, size) + b"FB" + struct.pack("<H", padding) + b"Z" * padding
        pieces.append(
            (header, b"PK\x03\x04" + fields + struct.pack("<2H", len(name), len(extra)) + name + extra + (data or b""))
        )
        place = (
            struct.pack("<5H2I", len(name), 28, 0, 0, 0, 0, _IN_ZIP64)
            + name
            + struct.pack("<2H3Q", 1, 24, size, size, header)
        )
        listing.append(b"PK\x01\x02" + struct.pack("<H", _VERSION) + fields + place)
    at, directory, count = members[-1].start + members[-1].size, b"".join(listing), len(members)
    end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, _VERSION, _VERSION, 0, 0, count, count, len(directory), at)
    end += b"PK\x06\x07" + struct.pack("<IQI", 0, at + len(directory), 1)
    end += b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, _IN_ZIP64, _IN_ZIP64, 0)
    return [*pieces, (at, directory + end)]


def torch_file(path: str, state: Any, names: dict[Lazy, str]) -> TorchFile:
    """`state` is plain data with lazy tensors in it. One that occurs twice is stored once."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(state)
    contents: list[tuple[str, bytes | Lazy]] = [("data.pkl", stream.getvalue()), ("byteorder", b"little")]
    contents += [*((f"data/{storage.key}", storage.tensor) for storage in pickler.storages), ("version", b"3\n")]
    members, entries, at = [], [], 0
    for name, content in contents:
        full_name = f"archive/{name}".encode()
        start = at + 54 + len(full_name)
        start += -start % _ALIGNMENT
        if isinstance(content, Lazy):
            members.append(_Member(full_name, at, start, content.nbytes, None))
            entries.append(Entry(names.get(content, name), content, start, content in names))
        else:
            members.append(_Member(full_name, at, start, len(content), content))
        at = start + members[-1].size
    offset, last = _frame(members, itertools.repeat(0))[-1]
    return TorchFile(path, offset + len(last), tuple(entries), b"", ((0, tuple(members)),))


def joined(path: str, files: Sequence[TorchFile]) -> TorchFile:
    entries: list[Entry] = []
    archives, size = [], 0
    for file in files:
        entries += (replace(entry, offset=size + entry.offset) for entry in file.entries)
        archives += [(size + start, members) for start, members in file.archives]
        size += file.size
    return TorchFile(path, size, tuple(entries), b"", tuple(archives))
