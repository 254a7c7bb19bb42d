"""Folders written by `torch.distributed.checkpoint`: their `.metadata`, or one such file for each rank."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from fsdp_convert.checkpoint.formats.contents import Contents, digest_of, integers
from fsdp_convert.checkpoint.formats.damage import (
    COPY_AGAIN,
    MAX_RANKS,
    Unfinished,
    damaged,
    inside,
    missing_files,
    parsing,
    read_index,
)
from fsdp_convert.checkpoint.formats.dcp.blobs import Blobs, ShardFiles
from fsdp_convert.checkpoint.formats.unpickle import collector_paused, unpickle
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.stored import Stored

_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_MAX_COMPRESSION = 50_000  # zstd's limit, which all-zero tensors approach
_UNREACHABLE = np.iinfo(np.int64).max


@dataclass
class _Listed:
    shape: Shape
    dtype: torch.dtype
    starts: list[Any] = field(default_factory=list)
    sizes: list[Any] = field(default_factory=list)
    blobs: list[tuple[int, int, int]] = field(default_factory=list)


def is_dcp(folder: Place) -> bool:
    return any(name == ".metadata" or name.endswith(".distcp") for name in folder.entries)


def read_dcp(folder: Place) -> Contents:
    indexes = _indexes(folder)
    reader = _Reader(folder)
    with collector_paused():
        for index in indexes:
            with parsing(index):
                reader.add(index)
        with parsing(indexes[0]):
            return reader.finish()


def _rank(name: str) -> int | None:
    match = _SHARD.fullmatch(name)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else None


def _indexes(folder: Place) -> list[Place]:
    if (folder / ".metadata").is_file():
        return [folder / ".metadata"]
    found = {int(match[1]) for name in folder.files() if (match := _RANK_METADATA.fullmatch(name))}
    if not found:
        raise Unfinished(
            f"{folder} has no .metadata, without which shards have no names or offsets. Either the save did "
            "not finish, or the hidden file was left out of a copy (`cp dir/*` skips it), or it is on the first "
            "node's disk. Copy it here, or use an earlier step."
        )
    ranks = found | {rank for name in folder.files() if (rank := _rank(name)) is not None}
    world_size = min(max(ranks) + 1, MAX_RANKS)
    if absent := [rank for rank in range(world_size) if rank not in found]:
        raise missing_files(folder, [f"__{rank}.metadata" for rank in absent], world_size, absent)
    return [folder / f"__{rank}.metadata" for rank in range(world_size)]


class _Reader:
    def __init__(self, folder: Place) -> None:
        self.contents, self.files = Contents(folder, "DCP"), ShardFiles()
        self.listed: dict[str, _Listed] = {}
        self.numbers: dict[str, int] = {}
        self.value_blobs: list[tuple[int, int, int]] = []

    def add(self, index: Place) -> None:
        data = read_index(index)
        self.contents.index_files.append(index)
        self.contents.digest = digest_of([self.contents.digest, data])
        root, _ = unpickle(data, index)
        if getattr(root, "kind", None) != "Metadata":
            raise ValueError("it is not a checkpoint's index")
        blobs = self._blobs(root.state["storage_data"], index)
        for key, entry in root.state["state_dict_metadata"].items():
            if not isinstance(key, str):
                raise ValueError("a key is not text")
            if entry.kind == "BytesStorageMetadata":
                if blob := blobs.pop((key, None), None):
                    self.value_blobs.append(blob)
                    self.contents.values.setdefault(key, partial(self.files.read_value, *blob))
            else:
                self._add_tensor(key, entry.state, blobs)
        paths = root.state.get("planner_data")
        if isinstance(paths, dict):
            self.contents.paths |= {key: tuple(path) for key, path in paths.items() if _spells(path, key)}

    def _blobs(self, stored: dict[Any, Any], index: Place) -> dict[tuple[str, Any], tuple[int, int, int]]:
        blobs, numbers = {}, self.numbers
        for position, blob in stored.items():
            where, what = blob.state, position.state
            if (name := where["relative_path"]) not in numbers:
                numbers[name] = len(numbers)
                self.files.places.append(inside(index.parent, name, index))
            if transforms := where.get("transform_descriptors"):
                if list(transforms) != ["stream.zstd/1"]:
                    raise CheckpointError(
                        f"{index.parent} was saved through {transforms}, and only zstd can be undone here. "
                        "Load it with the code that saved it, and save it plainly."
                    )
                self.files.compressed = True
            blobs[what["fqn"], what.get("offset")] = (numbers[name], where["offset"], where["length"])
        return blobs

    def _add_tensor(self, key: str, entry: dict[str, Any], blobs: dict[tuple[str, Any], tuple[int, int, int]]) -> None:
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        shape = integers(entry["size"])
        listed = self.listed.setdefault(key, _Listed(shape, dtype))
        if not isinstance(dtype, torch.dtype) or (listed.shape, listed.dtype) != (shape, dtype):
            raise ValueError(f"the shape or dtype of {key} is unreadable, or differs between ranks")
        for chunk in entry["chunks"]:
            starts, sizes = chunk.state["offsets"], chunk.state["sizes"]
            if 0 not in sizes and (blob := blobs.get((key, starts))):
                listed.starts.append(starts)
                listed.sizes.append(sizes)
                listed.blobs.append(blob)

    def finish(self) -> Contents:
        contents, places = self.contents, self.files.places
        contents.shard_files = places
        names = [*contents.place.files(), *self.numbers]
        contents.world_size = 1 + max((rank for name in names if (rank := _rank(name)) is not None), default=0)
        if absent := sorted((_rank(place.name) or 0, place.name) for place in places if not place.is_file()):
            ranks = [rank for rank, _ in absent]
            raise missing_files(contents.place, [name for _, name in absent], len(places), ranks)
        tables = {key: np.array(item.blobs, dtype=np.int64).reshape(-1, 3) for key, item in self.listed.items()}
        rows = np.vstack([np.empty((0, 3), dtype=np.int64), *tables.values()])
        self._check_lengths(np.vstack([rows, np.array(self.value_blobs, dtype=np.int64).reshape(-1, 3)]))
        first = np.full(len(places), _UNREACHABLE)
        np.minimum.at(first, rows[:, 0], rows[:, 1])
        self.files.tensor_starts = dict(enumerate(first.tolist()))
        if len(rows) and not self.files.holds_safetensors(int(rows[0, 0])):
            self._check_overlap(rows)
        self._check_filled()
        for key, item in self.listed.items():
            blobs = Blobs(self.files, key, item.dtype, tables[key])
            tensor = Stored(key, item.shape, item.dtype, item.starts, item.sizes, blobs, contents.place)
            if tensor.nbytes > int(tables[key][:, 2].sum()) * (_MAX_COMPRESSION if self.files.compressed else 1):
                raise ValueError(f"{key} {list(item.shape)} is larger than the bytes that are listed for it")
            contents.tensors[key] = tensor
        contents.format += " (zstd)" * self.files.compressed + " (safetensors)" * bool(self.files.is_safetensors)
        return contents

    def _check_lengths(self, rows: Any) -> None:
        if (rows < 0).any() or (rows > 1 << 60).any():
            raise ValueError("an offset or a length is impossible")
        needed = np.zeros(len(self.files.places), dtype=np.int64)
        np.maximum.at(needed, rows[:, 0], rows[:, 1] + rows[:, 2])
        for place, size in zip(self.files.places, needed.tolist()):
            if place.size < size:
                if place.size < 1024:
                    raise damaged(place, f"it is truncated to {place.size:,} of {size:,} bytes")
                raise CheckpointError(
                    f"{place} is truncated: it has {place.size:,} bytes, and .metadata needs {size:,}. "
                    f"The save or the copy did not finish, or is still running. {COPY_AGAIN}"
                )

    def _check_filled(self) -> None:
        """A crash can leave a file at its full length with no data. Every format begins with a byte that is not 0."""
        for place in self.files.places:
            if place.local and place.size and not any(place.read(0, min(place.size, 8))):
                raise damaged(place, "it begins with zeros")

    def _check_overlap(self, rows: Any) -> None:
        """Two chunks that share bytes would both pass their checksum, though one has lost its own."""
        rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        if ((rows[1:, 0] == rows[:-1, 0]) & (rows[1:, 1] < rows[:-1, 1] + rows[:-1, 2])).any():
            raise ValueError("two chunks are listed at the same bytes")


def _spells(path: Any, key: Any) -> bool:
    is_path = isinstance(path, tuple | list) and all(isinstance(step, str | int) for step in path)
    return is_path and ".".join(map(str, path)) == key
