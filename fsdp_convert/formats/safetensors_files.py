"""Safetensors files: whole tensors, or the per-rank pieces that torch's Hugging Face writer leaves."""

from __future__ import annotations

import json
import re
from math import prod
from typing import NamedTuple

from safetensors import safe_open

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.contents import Contents, digest_of, integers
from fsdp_convert.formats.damage import MAX_RANKS, damaged, missing_files, parsing, read_index
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.tensors.boxes import Box, Shape
from fsdp_convert.tensors.dtypes import ELEMENT_TYPES, ElementType
from fsdp_convert.tensors.stored import Chunks, Extent, Stored, plain_extent

RANK_FILE = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {element.safetensors_name: element for element in ELEMENT_TYPES.values() if element.safetensors_name}


class Piece(NamedTuple):
    place: Place
    start: int
    element: ElementType
    box: Box


class _Pieces(Chunks):
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces, self.block_bytes = pieces, pieces[0].place.store.block_bytes

    def file(self, index: int) -> Place:
        return self.pieces[index].place

    def locate(self, index: int, sizes: Shape) -> Extent:
        place, start, element, _ = self.pieces[index]
        return plain_extent(place, start, sizes, element)

    def read_with_torch(self, tensor: Stored) -> torch.Tensor | None:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for piece in self.pieces:
            if piece.place.local is None:
                return None
            with safe_open(piece.place.local, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
                whole[piece.box.slices] = file.get_tensor(tensor.name)
        return whole


def read_header(place: Place, start: int = 0) -> tuple[dict[str, Piece], bytes]:
    """The tensors of a safetensors file that begins at `start` and fills the rest of the place."""
    with parsing(place, start):
        length = int.from_bytes(read_index(place, start, 8), "little")
        text = read_index(place, start + 8, length, _MAX_HEADER_BYTES)
        header, data = json.loads(text), start + 8 + length
        offsets = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
        pieces, at = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            element, sizes = _TYPES[entry["dtype"]], integers(entry["shape"])
            end = at + prod(sizes) * element.itemsize
            if entry["data_offsets"] != [at, end]:
                raise ValueError(f"the offsets of {name} do not fit its shape")
            starts = integers(offsets[name]["saved_offsets"]) if name in offsets else (0,) * len(sizes)
            pieces[name], at = Piece(place, data + at, element, Box(starts, sizes)), end
        if data + at != place.size:
            raise damaged(place, f"it has {place.size:,} bytes, and its header describes {data + at:,}")
        return pieces, text


def read_safetensors(files: list[Place]) -> Contents:
    folder = files[0].parent
    ranks = {int(match[1]) - 1 for file in files if (match := RANK_FILE.fullmatch(file.name))}
    world_size = min(max(ranks, default=0) + 1, MAX_RANKS)
    headers = parallel_map(read_header, files)
    by_name: dict[str, list[Piece]] = {}
    for pieces, _ in headers:
        for name, piece in pieces.items():
            by_name.setdefault(name, []).append(piece)
    kind = "per-rank safetensors" if ranks else "safetensors"
    contents = Contents(folder if files[1:] else files[0], kind, world_size, digest_of(text for _, text in headers))
    contents.has_whole_shapes, contents.shard_files = not ranks, files
    for name, parts in by_name.items():
        if not ranks and len(parts) > 1:
            raise CheckpointError(
                f"{name} is in both {parts[0].place} and {parts[1].place.name}, which are probably left from "
                "different saves. Move the stale file away."
            )
        try:
            with parsing(parts[0].place):
                contents.tensors[name] = _join(name, parts, contents.place)
        except CheckpointError:
            # A rank that holds only replicas writes no file, so an absent one matters only when it leaves a gap.
            if ranks and (absent := sorted(set(range(world_size)) - ranks)):
                names = [f"shard-{rank + 1:05}-*.safetensors" for rank in absent]
                raise missing_files(folder, names, world_size, absent) from None
            raise
    return contents


def _join(name: str, parts: list[Piece], where: Place) -> Stored:
    if len({(part.element, len(part.box.starts), len(part.box.sizes)) for part in parts}) > 1:
        raise ValueError(f"the shards of {name} differ in dtype or dimensions")
    boxes = [part.box for part in parts if part.box.numel] or [parts[0].box]
    shape = tuple(max(box.starts[dim] + box.sizes[dim] for box in boxes) for dim in range(len(boxes[0].sizes)))
    starts, sizes = zip(*(part.box for part in parts))
    return Stored(name, shape, parts[0].element, starts, sizes, _Pieces(parts), where)
