"""The `torch.save` container: a zip of one pickle and raw storages, or the plain stream from before torch 1.6."""

from __future__ import annotations

import io
import struct
import zipfile
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from fsdp_convert.deferred import torch
from fsdp_convert.formats.contents import digest_of, integers
from fsdp_convert.formats.damage import damaged, read_index
from fsdp_convert.formats.unpickle import Stub, attributes, unpickle
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape, reach
from fsdp_convert.tensors.dtypes import ELEMENT_TYPES, ElementType
from fsdp_convert.tensors.stored import Extent, Storage

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_LEGACY_INDEX_BYTES = 16 << 20
_MAX_ITEMS = 1_000_000
_MAX_DEPTH = 32
_STORAGE_TYPES = {element.storage_name: element for element in ELEMENT_TYPES.values() if element.storage_name}
_STORAGE_TYPES["UntypedStorage"] = ELEMENT_TYPES["uint8"]
# torchao's training wrappers, each with the attribute that holds the full-precision weight. A class must be known by
# name: an inner tensor of the right shape and dtype could still lack a scale.
_WRAPPED_WEIGHTS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "WeightWithDelayedFloat8CastTensor": "_tensor",
    "WeightWithStaticFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "ScaledGroupedMMTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
}


@dataclass(slots=True, eq=False)
class ZipEntry:
    """One storage. In a zip, its bytes begin after a header whose length only that header tells."""

    place: Place
    element: ElementType
    size: int
    checksum: int | None = None
    header: int = 0
    end: int = 0
    found: Storage | None = None

    def storage(self) -> Storage:
        if self.found is None:
            start = _data_start(self.place, self.header, self.size, self.end)
            self.found = Storage(self.place, start, self.size, self.checksum)
        return self.found


@dataclass(frozen=True, slots=True)
class Saved:
    """A dense tensor as its pickle describes it."""

    entry: ZipEntry
    element: ElementType
    offset: int
    sizes: Shape
    strides: Shape

    def extent(self) -> Extent:
        return Extent(self.entry.storage(), self.offset, self.strides)

    def read(self) -> torch.Tensor:
        storage = self.entry.storage()
        data = bytearray(storage.place.read(storage.start, storage.size))
        if storage.checksum is not None and crc32(data) != storage.checksum:
            raise ValueError("a tensor fails its checksum")
        flat = torch.frombuffer(data or bytearray(16), dtype=self.element.dtype)
        return flat.as_strided(self.sizes, self.strides, self.offset).clone()


def _data_start(place: Place, header: int, size: int, end: int) -> int:
    fixed = read_index(place, header, 30)
    start: int = header + 30 + sum(struct.unpack_from("<HH", fixed, 26))
    if not fixed.startswith(ZIP_MAGIC) or start + size > end:
        raise damaged(place, f"there is no tensor at byte {header:,}", header)
    return start


class _Window(io.RawIOBase):
    """A range of a place as a file of its own."""

    def __init__(self, place: Place, start: int, length: int) -> None:
        self.place, self.start, self.length, self.at = place, start, length, 0
        self.tail_at = max(0, length - 4096)  # zipfile reads the end in several small steps
        self.tail = place.read(start + self.tail_at, length - self.tail_at)

    def seek(self, offset: int, whence: int = 0) -> int:
        if (target := offset + (0, self.at, self.length)[whence]) < 0:
            raise OSError("before the start")
        self.at = target
        return target

    def read(self, size: int = -1) -> bytes:
        size = max(0, self.length - self.at if size < 0 else min(size, self.length - self.at))
        at, self.at = self.at, self.at + size
        if at >= self.tail_at:
            return self.tail[at - self.tail_at :][:size]
        return read_index(self.place, self.start + at, size)


class Archive:
    """One `torch.save` file, or such a range of a file. `root` is its object. Call within `damage.parsing`."""

    def __init__(self, place: Place, start: int = 0, length: int | None = None) -> None:
        self.place, self.start = place, start
        self.saved_as = ""  # torch names the zip's one folder after the file, if it was given an ASCII path
        self.end = start + (place.size if length is None else length)
        self._entries: dict[str, ZipEntry] = {}
        self._members: dict[str, zipfile.ZipInfo] = {}
        if place.read(start, min(len(LEGACY_MAGIC), self.end - start)) == LEGACY_MAGIC:
            self.root = self._read_legacy()
            return
        try:
            members = zipfile.ZipFile(_Window(place, start, self.end - start)).infolist()
        except zipfile.BadZipFile as error:
            raise damaged(place, "it is cut short, or was not written by torch.save", start) from error
        self._members = {member.filename.partition("/")[2]: member for member in members}
        self.saved_as = self._members["data.pkl"].filename.partition("/")[0]
        if "byteorder" in self._members and self._record("byteorder") != b"little":
            raise ValueError("it was written on a big-endian machine")
        self.digest = digest_of(f"{member.CRC} {member.file_size} " for member in members)
        self.root, _ = unpickle(self._record("data.pkl"), storage=self._entry)

    def storages(self) -> list[ZipEntry]:
        """All that its pickle refers to, within objects of unknown classes too."""
        return list(self._entries.values())

    def _member(self, name: str) -> zipfile.ZipInfo:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after it was saved")
        if member.header_offset < 0 or self.start + member.header_offset + member.file_size > self.end:
            raise ValueError(f"{name} lies outside it")
        return member

    def _record(self, name: str) -> bytes:
        member = self._member(name)
        start = _data_start(self.place, self.start + member.header_offset, member.file_size, self.end)
        data = read_index(self.place, start, member.file_size)
        if member.CRC and crc32(data) != member.CRC:
            raise ValueError(f"{name} fails its checksum")
        return data

    def _entry(self, reference: Any) -> ZipEntry | None:
        _, storage_class, key, _device, numel, *_ = reference
        if self._members and storage_class.kind not in _STORAGE_TYPES:
            return None  # a quantised or complex128 storage, whose tensor the job may not need
        if key not in self._entries:
            element = _STORAGE_TYPES[storage_class.kind]
            entry = self._entries[key] = ZipEntry(
                self.place, element, integers([numel])[0] * element.itemsize, end=self.end
            )
            if self._members:
                member = self._member(f"data/{key}")
                if member.file_size != entry.size:
                    raise ValueError(f"storage {key} has {member.file_size:,} bytes, not {entry.size:,}")
                entry.header, entry.checksum = self.start + member.header_offset, member.CRC or None
        return self._entries[key]

    def _read_legacy(self) -> Any:
        """Five pickles (magic, version, system, the object, its storages' keys), then each storage after its length."""
        data = self.place.read(self.start, min(_LEGACY_INDEX_BYTES, self.end - self.start))
        at, objects = 0, []
        for _ in range(5):
            found, at = unpickle(data, start=at, storage=self._entry)
            objects.append(found)
        self.digest, at = digest_of([data]), self.start + at
        for key in objects[4]:
            entry = self._entries[key]
            entry.found = Storage(self.place, at + 8, entry.size, None)
            at += 8 + entry.size
        if at > self.end or set(objects[4]) != self._entries.keys():
            raise damaged(self.place, "it is cut short", self.start)
        return objects[3]


class Subclass(NamedTuple):
    """A tensor of a class that has no storage of its own, such as DTensor."""

    name: str
    element: ElementType
    shape: Shape
    state: Any

    @property
    def fields(self) -> dict[str, Any]:
        return attributes(self.state)


def subclass_of(value: Any) -> Subclass | None:
    if not isinstance(value, Stub) or value.kind != "_rebuild_from_type_v2":
        return None
    rebuild, kind, arguments, state = value.args
    if rebuild.kind != "_rebuild_wrapper_subclass":
        return None
    if not isinstance(element := arguments[1], ElementType):
        raise ValueError(f"a {kind.kind} has no dtype")
    return Subclass(kind.kind, element, integers(arguments[2]), state)


def class_name(value: Any) -> str:
    """What to call an object that cannot be read. A DTensor is called by the class of its local tensor."""
    if (subclass := subclass_of(value)) and subclass.name == "DTensor":
        value = plain_value(subclass.fields["_local_tensor"])
    if not isinstance(value, Stub):
        return type(value).__name__
    return str(value.args[1] if value.kind == "_rebuild_from_type_v2" else value)


def plain_value(value: Any) -> Any:
    """A tensor without the wrapping of a parameter, of a tensor with attributes, or of a float8 training weight."""
    for _ in range(_MAX_DEPTH):
        if not isinstance(value, Stub):
            return value
        if value.kind.startswith("_rebuild_parameter"):
            value = value.args[0]
        elif value.kind != "_rebuild_from_type_v2":
            return value
        elif value.args[0].kind.startswith("_rebuild_tensor"):
            value = value.args[0](*value.args[2])
        elif (inner := _WRAPPED_WEIGHTS.get(value.args[1].kind)) and inner in attributes(value.args[3]):
            value = attributes(value.args[3])[inner]
        else:
            return value
    raise ValueError("it is nested without end")


def dense(value: Any) -> Saved | None:
    value = plain_value(value)
    if not isinstance(value, Stub) or not value.kind.startswith("_rebuild_tensor"):
        return None
    entry, offset, sizes, strides = value.args[:4]
    if entry is None:
        return None
    element = value.args[6] if value.kind.endswith("v3") else entry.element
    saved = Saved(entry, element, integers([offset])[0], integers(sizes), integers(strides))
    span = reach(saved.sizes, saved.strides)
    if len(sizes) != len(strides) or (span and (offset + span) * element.itemsize > entry.size):
        raise ValueError("a tensor reaches beyond its storage")
    if prod(saved.sizes) > max(span, 1 << 24):  # a broadcast view could otherwise fill any disk
        raise ValueError("a tensor is far larger than its storage")
    return saved


def plain(value: Any) -> Any:
    """A small pickled value as ordinary Python data, with its tensors read."""
    budget = iter(range(_MAX_ITEMS))  # a pickle can hold one list many times over, at each of many depths

    def convert(value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH or next(budget, None) is None:
            raise ValueError("it is nested without end")
        if isinstance(value, dict):
            return {key: convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(convert(item, depth + 1) for item in value)
        if isinstance(value, ElementType):
            return value.dtype
        if not callable(value):  # classes and their objects are all callable here
            return value
        if saved := dense(value):
            return saved.read()
        raise ValueError(f"it holds an object of {class_name(value)}, which is not plain data")

    return convert(value, 0)
