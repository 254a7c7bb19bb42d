"""A DCP folder: its `.metadata`, or one such file for each rank, checked against its shard files."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pickletools import genops
from typing import Any

import numpy as np

from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.contents import Contents, KeyPath, integers, text
from fsdp_convert.formats.damage import (
    COPY_AGAIN,
    MAX_INDEX_BYTES,
    MAX_RANKS,
    Unfinished,
    damaged,
    inside,
    missing_files,
    parsing,
    readable_or_not,
    unsupported,
)
from fsdp_convert.formats.dcp.blobs import Blobs, ShardFiles
from fsdp_convert.formats.dcp.records import BlobColumns, Numbers, read_metadata
from fsdp_convert.formats.unpickle import Stub, collector_paused
from fsdp_convert.messages import size_text
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Indices, Shape
from fsdp_convert.tensors.dtypes import ElementType
from fsdp_convert.tensors.stored import MAX_DIMENSIONS, Stored

_NO_BOX = 0  # the box number of a value that is no tensor
_EMPTY = -1  # the box number of a chunk without elements
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_MAX_METADATA_BYTES = 64 << 30
_SMALL_METADATA_BYTES = 16 << 20
_MAX_COMPRESSION = 50_000  # zstd's limit, which all-zero tensors approach
_MAX_PACKING = 64  # a quantised tensor reports its full dtype, and may store one bit for each element


class Index:
    """Call `add` for each file and then `finish`, all within `damage.parsing`."""

    def __init__(self, folder: Place) -> None:
        self.columns, self.digest = BlobColumns(folder), ""
        self.tensors: dict[str, tuple[Shape, ElementType] | Exception] = {}  # an error waits until it matters
        self.values: dict[str, None] = {}
        self.paths: dict[str, KeyPath] = {}
        self._boxes = Numbers({(None, ()): _NO_BOX})
        self._box_starts = [self.columns.starts[None]]
        self._tables: list[tuple[Indices, Indices, Indices]] = []

    def add(self, place: Place, *, scan: bool = True) -> None:
        """`scan=False` unpickles every record, which is slow but serves as the scanner's reference."""
        root, self.digest = read_metadata(place, self.columns, self.digest, scan=scan)
        if not isinstance(root, Stub) or "state_dict_metadata" not in root.fields:
            held = f"an object of {root}" if isinstance(root, Stub) else f"a {type(root).__name__}"
            raise ValueError(f"it holds {held}, not a checkpoint's index")
        names, boxes = self._list_chunks(root.fields["state_dict_metadata"], place)
        self._join(names, boxes, self.columns.table(root.state.pop("storage_data")))
        if isinstance(paths := root.fields.get("planner_data"), dict):
            self.paths |= {key: tuple(path) for key, path in paths.items() if _spells(path, key)}

    def _list_chunks(self, entries: dict[str, Any], place: Place) -> tuple[Indices, Indices]:
        """The name number and box number of each chunk."""
        names, counts, box_number = [], [], cache(self._box_number)
        boxes: list[int] = []
        for key, entry in entries.items():
            names.append(self.columns.names[text(key)])
            listed = len(boxes)
            if entry.kind == "BytesStorageMetadata":
                self.values[key] = None
                boxes.append(_NO_BOX)
            else:
                try:
                    self._describe(key, entry, place)
                    boxes += map(box_number, entry.state["chunks"])
                except Exception as error:
                    self.tensors[key] = error
            counts.append(len(boxes) - listed)
        return np.repeat(np.array(names, dtype=np.int64), counts), np.array(boxes, dtype=np.int64)

    def _describe(self, key: str, entry: Stub, place: Place) -> None:
        if entry.is_foreign and "chunks" not in entry.fields:
            raise unsupported(place, key, str(entry))
        properties = entry.state["properties"].state
        element = properties["dtype"] if isinstance(properties, dict) else properties[0]
        if not isinstance(element, ElementType):
            raise ValueError(f"the dtype of {key} is unreadable, or newer than this version of torch")
        description = (integers(entry.state["size"]), element)
        if self.tensors.setdefault(key, description) != description:
            raise ValueError(f"the shape or dtype of {key} differs between ranks")

    def _box_number(self, chunk: Stub) -> int:
        starts, sizes = integers(chunk.state["offsets"]), integers(chunk.state["sizes"])
        if 0 in sizes:
            return _EMPTY
        if len(starts) != len(sizes) or len(sizes) > MAX_DIMENSIONS:
            raise ValueError("a chunk has an impossible number of dimensions")
        if (starts, sizes) not in self._boxes:
            self._box_starts.append(self.columns.starts[starts])
        return self._boxes[starts, sizes]

    def _join(self, names: Indices, boxes: Indices, blobs: Indices) -> None:
        """Find each chunk's blob by its name and start. A chunk without one is dropped, and shows as a gap."""
        keys = np.append(-1, blobs[:, 0] << 32 | blobs[:, 1])
        order = np.argsort(keys, kind="stable")
        wanted = names << 32 | np.array(self._box_starts)[boxes]
        found = order[np.searchsorted(keys[order], wanted, side="right") - 1]
        kept = (keys[found] == wanted) & (boxes != _EMPTY)
        self._tables.append((names[kept], boxes[kept], blobs[found[kept] - 1, 2:]))

    def finish(self) -> None:
        """Sort the rows by name. `blobs` then has each row's file number, offset and length."""
        names, boxes, blobs = map(np.concatenate, zip(*self._tables))
        self._tables.clear()
        order = np.argsort(names, kind="stable")
        self._box_numbers: Indices = boxes[order]
        self.blobs: Indices = blobs[order]
        self._first_rows = np.searchsorted(names[order], np.arange(len(self.columns.names) + 1)).tolist()
        self._box_table = np.zeros((len(self._boxes), 1 + 2 * MAX_DIMENSIONS), dtype=np.int64)
        for row, (starts, sizes) in zip(self._box_table, self._boxes):
            row[: 1 + 2 * len(sizes)] = (-1,) if starts is None else (len(sizes), *starts, *sizes)

    @property
    def is_sound(self) -> bool:
        return not any(isinstance(description, Exception) for description in self.tensors.values())

    def rows(self, key: str) -> slice:
        name = self.columns.names[key]
        return slice(self._first_rows[name], self._first_rows[name + 1])

    def tensor_blobs(self) -> Indices:
        rows: Indices = self.blobs[self._box_numbers != _NO_BOX]
        return rows

    def description(self, key: str) -> tuple[Shape, ElementType]:
        if isinstance(description := self.tensors[key], Exception):
            raise description
        return description

    def boxes(self, key: str, dimensions: int) -> tuple[Indices, Indices]:
        """The starts and the sizes of a tensor's chunks."""
        boxes = self._box_table[self._box_numbers[self.rows(key)], : 1 + 2 * dimensions]
        if (boxes[:, 0] != dimensions).any():
            raise ValueError(f"the chunks of {key} do not have its dimensions")
        return boxes[:, 1 : 1 + dimensions], boxes[:, 1 + dimensions :]


def _spells(path: Any, key: Any) -> bool:
    is_path = isinstance(path, tuple | list) and all(isinstance(step, str | int) for step in path)
    return is_path and ".".join(map(str, path)) == key


def is_dcp(folder: Place) -> bool:
    return any(name == ".metadata" or name.endswith(".distcp") for name in folder.entries)


def read_dcp(folder: Place) -> Contents:
    """Describe a checkpoint from its index. A tensor that the index describes unsoundly becomes `Unreadable`."""
    places = _indexes(folder)
    _check_index_size(folder, places)
    with collector_paused(), parsing(places[0]):
        index, digest = _read_index(folder, places)
        return _contents(folder, index, digest, places)


@dataclass(frozen=True)
class _IndexFile:
    """A `.metadata` file. Two are equal if they differ only in the path and the ids with which torch ends each."""

    place: Place = field(compare=False)
    records: bytes
    ending: tuple[Any, ...]  # the opcodes from `storage_meta` on, without their strings


@lru_cache(maxsize=1)
def _shared_index(file: _IndexFile) -> Index:
    """A run's steps are all cut alike, so one step's index serves the next."""
    return _parse(file.place.parent, [file.place])


def _read_index(folder: Place, places: list[Place]) -> tuple[Index, str]:
    """The index, and the digest of its files."""
    if len(places) == 1 and places[0].size <= _SMALL_METADATA_BYTES:
        records, _, ending = (data := places[0].read()).rpartition(b"\x8c\x0cstorage_meta")
        with suppress(ValueError):  # the ending is damaged, which the parser will say
            opcodes = tuple((op.code, None if isinstance(arg, str) else arg) for op, arg, _ in genops(ending))
            # The error of an unsound tensor names the file that it was found in.
            if records and (index := _shared_index(_IndexFile(places[0], records, opcodes))).is_sound:
                return index, hashlib.sha256(data).hexdigest()
    index = _parse(folder, places)
    return index, index.digest


def _parse(folder: Place, places: list[Place]) -> Index:
    index = Index(folder)
    for place in places:
        with parsing(place):
            index.add(place)
    index.finish()
    return index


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


def _check_index_size(folder: Place, indexes: list[Place]) -> None:
    """A chunk takes about 150 bytes in the index, and more than that in its shard file even if it is tiny."""
    size = sum(place.size for place in indexes)
    if size > _MAX_METADATA_BYTES:
        raise CheckpointError(
            f"{indexes[0]} takes {size_text(size)}, beyond the limit of {size_text(_MAX_METADATA_BYTES)}, which "
            f"no real run reaches. {COPY_AGAIN}"
        )
    if size > _SMALL_METADATA_BYTES and size > 4 * (shards := _bytes_under(folder) - size):
        raise CheckpointError(
            f"{indexes[0]} takes {size_text(size)}, which is too large to describe the {size_text(shards)} of shard "
            f"files beside it. Either it is damaged, or most of the shards are missing. {COPY_AGAIN}"
        )


def _bytes_under(folder: Place) -> int:
    places = [folder, *(folder / name for name in folder.folders())]
    return sum(size or 0 for place in places for size in place.entries.values())


def _contents(folder: Place, index: Index, digest: str, indexes: list[Place]) -> Contents:
    names = list(index.columns.files)
    files = ShardFiles([inside(folder, name, indexes[0]) for name in names], index.columns.is_compressed)
    if absent := sorted((_rank(place.name) or 0, place.name) for place in files.places if not place.is_file()):
        raise missing_files(folder, [name for _, name in absent], len(names), [rank for rank, _ in absent])
    _check_lengths(files.places, index.blobs)
    _check_filled(files.places)
    if len(rows := index.tensor_blobs()):
        first = np.full(len(names), np.iinfo(np.int64).max)
        np.minimum.at(first, rows[:, 0], rows[:, 1])
        files.tensor_starts = first.tolist()
        if not files.holds_safetensors(int(rows[0, 0])):
            _check_overlap(files.places, rows)
    contents = Contents(
        folder,
        "DCP" + " (zstd)" * files.compressed + " (safetensors)" * bool(files.is_safetensors),
        world_size=1 + max((_rank(name) or 0 for name in [*folder.files(), *names]), default=0),
        digest=digest,
        index_files=indexes,
        shard_files=sorted(files.places, key=lambda place: (_rank(place.name) or 0, place.name)),
        paths=index.paths,
    )
    for key in index.values:
        if len(blobs := index.blobs[index.rows(key)]):
            file, offset, length = blobs[0].tolist()
            contents.values[key] = partial(files.read_value, file, offset, length)
            contents.archives[key] = partial(files.archive, file, offset, length, MAX_INDEX_BYTES)
    for key in index.tensors:
        contents.tensors[key] = readable_or_not(indexes[0], partial(_tensor, key, index, files, folder))
    return contents


def _tensor(key: str, index: Index, files: ShardFiles, folder: Place) -> Stored:
    shape, element = index.description(key)
    blobs = Blobs(files, key, element, index.blobs[index.rows(key)])
    starts, sizes = index.boxes(key, len(shape))
    tensor = Stored(key, shape, element, starts, sizes, blobs, folder)
    if tensor.nbytes > int(blobs.table[:, 2].sum()) * (_MAX_COMPRESSION if files.compressed else _MAX_PACKING):
        raise ValueError(f"{key} {list(shape)} is larger than the bytes that are listed for it")
    return tensor


def _check_lengths(places: list[Place], rows: Indices) -> None:
    needed = np.zeros(len(places), dtype=np.int64)
    np.maximum.at(needed, rows[:, 0], rows[:, 1] + rows[:, 2])
    for place, size in zip(places, needed.tolist()):
        if place.size < size:
            if place.size < 1024:
                raise damaged(place, f"it is truncated to {place.size:,} of {size:,} bytes")
            raise CheckpointError(
                f"{place} is truncated: it has {place.size:,} bytes, and .metadata needs {size:,}. "
                f"The save or the copy did not finish, or is still running. {COPY_AGAIN}"
            )


def _check_filled(places: list[Place]) -> None:
    """A crash can leave a file at its full length with no data. Every format begins with a byte that is not 0."""
    for place in places:
        if place.local and place.size and not any(place.read(0, min(place.size, 8))):
            raise damaged(place, "it begins with zeros")


def _check_overlap(places: list[Place], rows: Indices) -> None:
    """Two chunks that share bytes would both pass their checksum, though one has lost its own."""
    starts = np.cumsum([0, *(place.size for place in places)])[rows[:, 0]] + rows[:, 1]  # as if the files were joined
    if (np.sort(starts)[1:] < np.sort(starts + rows[:, 2])[:-1]).any():
        raise ValueError("two chunks are listed at the same bytes")
