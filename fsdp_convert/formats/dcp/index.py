"""What a checkpoint's `.metadata` files say, joined into one table with a row for each chunk."""

from functools import cache
from typing import Any

import numpy as np
import torch

from fsdp_convert.formats.contents import KeyPath, integers, text
from fsdp_convert.formats.damage import unsupported
from fsdp_convert.formats.dcp.records import BlobColumns, Numbers, read_metadata
from fsdp_convert.formats.unpickle import Inert
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Indices, Shape
from fsdp_convert.tensors.stored import MAX_DIMENSIONS

_NO_BOX = 0  # the box number of a value that is no tensor
_EMPTY = -1  # the box number of a chunk without elements


class Index:
    """Call `add` for each file and then `finish`, all within `damage.parsing`."""

    def __init__(self, folder: Place) -> None:
        self.columns, self.digest = BlobColumns(folder), ""
        self.tensors: dict[str, tuple[Shape, torch.dtype] | Exception] = {}  # an error waits until it matters
        self.values: dict[str, None] = {}
        self.paths: dict[str, KeyPath] = {}
        self._boxes = Numbers({(None, ()): _NO_BOX})
        self._box_starts = [self.columns.starts[None]]
        self._tables: list[tuple[Indices, Indices, Indices]] = []

    def add(self, place: Place, *, scan: bool = True) -> None:
        """`scan=False` unpickles every record, which is slow but serves as the scanner's reference."""
        root, self.digest = read_metadata(place, self.columns, self.digest, scan=scan)
        if not isinstance(root, Inert) or "state_dict_metadata" not in root.fields:
            held = f"an object of {root}" if isinstance(root, Inert) else f"a {type(root).__name__}"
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

    def _describe(self, key: str, entry: Inert, place: Place) -> None:
        if entry.is_foreign and "chunks" not in entry.fields:
            raise unsupported(place, key, str(entry))
        properties = entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"the dtype of {key} is unreadable, or newer than this version of torch")
        description = (integers(entry.state["size"]), dtype)
        if self.tensors.setdefault(key, description) != description:
            raise ValueError(f"the shape or dtype of {key} differs between ranks")

    def _box_number(self, chunk: Inert) -> int:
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

    def rows(self, key: str) -> slice:
        name = self.columns.names[key]
        return slice(self._first_rows[name], self._first_rows[name + 1])

    def tensor_blobs(self) -> Indices:
        rows: Indices = self.blobs[self._box_numbers != _NO_BOX]
        return rows

    def description(self, key: str) -> tuple[Shape, torch.dtype]:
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
