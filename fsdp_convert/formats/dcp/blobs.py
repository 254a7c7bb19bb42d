"""The chunks inside `.distcp` files: `torch.save` archives, zstd frames around them, or safetensors."""

from __future__ import annotations

import pickle
import struct
import warnings
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Archive, class_name, plain
from fsdp_convert.formats.damage import parsing, unsupported
from fsdp_convert.formats.decoded import decompressed, saved_tensor
from fsdp_convert.formats.safetensors_files import Piece, read_header
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Indices, Shape, is_row_major
from fsdp_convert.tensors.dtypes import ElementType
from fsdp_convert.tensors.stored import Chunks, Extent, Storage, Stored, corrupt, plain_extent

_MAX_FRAME = 16 << 10  # a longer head is not cached
_DESCRIPTOR = b"PK\x07\x08"  # follows a zip member's bytes, and holds their checksum


class _Frame(NamedTuple):
    """The bytes before the data in a `torch.save` archive. Chunks of one shape share them, so only one is parsed."""

    head: bytes
    size: int
    offset: int
    strides: Shape
    is_exact: bool  # the storage is the chunk's elements, in order, and no more


@dataclass
class ShardFiles:
    """The files of one DCP folder, with the archive heads and safetensors headers that have been parsed so far."""

    places: list[Place] = field(default_factory=list)
    compressed: bool = False
    frames: dict[tuple[int, Shape, ElementType], _Frame] = field(default_factory=dict)
    headers: dict[int, dict[str, Piece]] = field(default_factory=dict)
    tensor_starts: list[int] = field(default_factory=list)  # where each file's first tensor is said to be
    is_safetensors: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Headers list every tensor's chunks, and another rank is sent only the tensors that it reads."""
        return self.__dict__ | {"headers": {}}

    def holds_safetensors(self, file: int) -> bool:
        """`.metadata` does not name the format, and one save has only one."""
        if self.is_safetensors is None:
            place, start = self.places[file], self.tensor_starts[file]
            self.is_safetensors = place.read(start, min(10, place.size - start))[8:] == b'{"'
        return self.is_safetensors

    def archive(self, file: int, offset: int, length: int, limit: int) -> Archive:
        place = self.places[file]
        if self.compressed:
            return Archive(decompressed(place, offset, length, limit))
        return Archive(place, offset, length)

    def read_value(self, file: int, offset: int, length: int) -> Any:
        with parsing(self.places[file], offset):
            return plain(self.archive(file, offset, length, 1 << 30).root)


class Blobs(Chunks):
    """The chunks of one tensor. torch calls the bytes that it writes for a chunk a blob."""

    def __init__(self, files: ShardFiles, name: str, element: ElementType, table: Indices) -> None:
        """`table` has a row for each chunk: its file's number, its offset and its length."""
        self.files, self.name, self.element, self.table = files, name, element, table
        self.block_bytes = files.places[0].store.block_bytes if files.places else Chunks.block_bytes

    def file(self, index: int) -> Place:
        return self.files.places[int(self.table[index, 0])]

    def byte_range(self, index: int, sizes: Shape) -> tuple[int, int]:
        _, offset, length = self.table[index].tolist()
        return offset, length

    def read_whole(self, indices: Indices, sizes: Shape, buffer: memoryview) -> int:
        """One request takes a blob's head, its data and its checksum, once a blob of that shape has been parsed."""
        frame_length = int(self.table[indices[0], 2])
        frame = self.files.frames.get((frame_length, sizes, self.element))
        if frame is None or not frame.is_exact:
            return 0
        places, size, head, tail = self.files.places, frame.size, bytearray(len(frame.head)), bytearray(8)
        head_view, tail_view = memoryview(head), memoryview(tail)
        for done, (file, offset, length) in enumerate(self.table[indices].tolist()):
            if length != frame_length:
                return done
            place, data = places[file], buffer[done * size : (done + 1) * size]
            place.store.read_into(place.path, offset, (head_view, data, tail_view))
            if head != frame.head or not (checksum := _described_checksum(tail)):
                return done
            if crc32(data) != checksum:
                raise corrupt(place, self.name)
        return len(indices)

    def locate(self, index: int, sizes: Shape) -> Extent:
        file, offset, length = self.table[index].tolist()
        place = self.files.places[file]
        with parsing(place, offset):
            if self.files.holds_safetensors(file):
                return self._by_key(file, sizes)
            frame = self.files.frames.get((length, sizes, self.element))
            if frame and place.read(offset, len(frame.head)) == frame.head:
                start = offset + len(frame.head)
                if checksum := _described_checksum(place.read(start + frame.size, 8)):
                    return Extent(Storage(place, start, frame.size, checksum), frame.offset, frame.strides)
            return self._parse(file, offset, length, sizes)

    def _by_key(self, file: int, sizes: Shape) -> Extent:
        if file not in self.files.headers:
            self.files.headers[file], _ = read_header(self.files.places[file], self.files.tensor_starts[file])
        piece = self.files.headers[file][self.name]
        self._compare(piece.place, piece.box.sizes, piece.element, sizes)
        return plain_extent(piece.place, piece.start, sizes, self.element)

    def _parse(self, file: int, offset: int, length: int, sizes: Shape) -> Extent:
        place, nbytes = self.files.places[file], prod(sizes) * self.element.itemsize
        root = self.files.archive(file, offset, length, 16 * nbytes + (1 << 20)).root
        if (saved := saved_tensor(root)) is None:
            raise unsupported(place, self.name, class_name(root))
        self._compare(place, saved.sizes, saved.element, sizes)
        extent = saved.extent()
        storage = extent.storage
        if storage.place == place and storage.start - offset < _MAX_FRAME:
            head = place.read(offset, storage.start - offset)
            exact = storage.size == nbytes and is_row_major(sizes, saved.strides)
            self.files.frames[length, sizes, self.element] = _Frame(
                head, storage.size, saved.offset, saved.strides, exact
            )
        return extent

    def _compare(self, place: Place, found: Shape, element: ElementType, sizes: Shape) -> None:
        if (found, element) != (sizes, self.element):
            raise CheckpointError(
                f"{place} does not match .metadata: it holds {list(found)} {element.name} for {self.name}, where "
                f"{list(sizes)} {self.element.name} is expected. The files come from different saves, or were renamed. "
                "Copy the whole folder again."
            )

    def read_with_torch(self, tensor: Stored) -> torch.Tensor | None:
        """Stock `dcp.load`, given metadata that was parsed safely. It loads each chunk with `weights_only`."""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import metadata as stock
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.filesystem import _StorageInfo
        from torch.distributed.checkpoint.state_dict_loader import load

        rows = self.table[tensor.indices].tolist()
        paths = [self.files.places[file].local for file, _, _ in rows]
        if not rows or None in paths or self.files.holds_safetensors(rows[0][0]):
            return None
        chunks = [stock.ChunkStorageMetadata(*map(torch.Size, box)) for box in tensor.boxes()]
        entry = stock.TensorStorageMetadata(stock.TensorProperties(tensor.dtype), torch.Size(tensor.shape), chunks)
        transforms = ["stream.zstd/1"] if self.files.compressed else None
        places = {
            stock.MetadataIndex("tensor", chunk.offsets): _StorageInfo(str(path), offset, length, transforms)
            for chunk, path, (_, offset, length) in zip(chunks, paths, rows)
        }

        class Reader(dcp.FileSystemReader):  # type: ignore[name-defined, misc, unused-ignore]
            def read_metadata(self, *args: Any, **kwargs: Any) -> stock.Metadata:
                return stock.Metadata({"tensor": entry}, storage_data=places)

        state = {"tensor": torch.empty(tensor.shape, dtype=tensor.dtype)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                load(state, storage_reader=Reader("/"), no_dist=True)
            except CheckpointException as error:
                failure = error.failures[0][0]
                if isinstance(failure, pickle.UnpicklingError):
                    return None  # torch reads a tensor subclass only once its library is imported
                raise failure from None
        return state["tensor"]


def _described_checksum(tail: bytes | bytearray) -> int:
    magic, checksum = struct.unpack("<4sI", tail)
    return int(checksum) if magic == _DESCRIPTOR else 0
