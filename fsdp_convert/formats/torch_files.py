"""State dicts written by `torch.save`: one whole file, the files of an index, or one file for each rank."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Archive, Saved, class_name, plain, plain_value
from fsdp_convert.formats.contents import Contents, KeyPath, digest_of
from fsdp_convert.formats.damage import (
    COPY_AGAIN,
    MAX_RANKS,
    damaged,
    missing_files,
    parsing,
    readable_or_not,
)
from fsdp_convert.formats.meshes import Pieces, pieces_of
from fsdp_convert.formats.unpickle import Stub, collector_paused
from fsdp_convert.messages import cause
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.stored import Chunks, Extent, Signature, Stored, Unreadable

_MAX_ENTRIES = 10_000_000


class _SavedChunks(Chunks):
    def __init__(self, parts: list[Saved], path: KeyPath | None, block_bytes: int) -> None:
        self.parts, self.path, self.block_bytes = parts, path, block_bytes

    def file(self, index: int) -> Place:
        return self.parts[index].entry.place

    def locate(self, index: int, sizes: Shape) -> Extent:
        return self.parts[index].extent()

    def signature(self, index: int, sizes: Shape) -> Signature | None:
        part, entry = self.parts[index], self.parts[index].entry  # the zip's directory has the checksum already
        return None if entry.checksum is None else (entry.size, entry.checksum, part.offset, part.strides)

    def read_with_torch(self, tensor: Stored) -> torch.Tensor | None:
        if self.path is None or (file := self.parts[0].entry.place.local) is None:
            return None
        try:
            value = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except Exception:
            return None  # torch's safe loader takes fewer files than we do
        for step in self.path:
            value = value[step]
        return value.detach() if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _holds_tensors(value: Any) -> bool:
    value = plain_value(value)
    return isinstance(value, dict) or getattr(value, "kind", "").startswith("_rebuild")


def _is_foreign(path: KeyPath, value: Any) -> bool:
    """An object under a parameter's dotted name, such as a NumPy array, must not pass for a mere setting."""
    return isinstance(value, Stub) and (value.is_foreign or "." in str(path[-1]))


def _leaves(root: Any) -> Iterator[tuple[KeyPath, Any]]:
    waiting: list[tuple[KeyPath, Any]] = [((), root)]
    for _ in range(_MAX_ENTRIES):
        if not waiting:
            return
        path, value = waiting.pop()
        if len(path) > 32:
            break
        if isinstance(value, dict):
            waiting += reversed([((*path, key), item) for key, item in value.items()])
        elif isinstance(value, list | tuple) and any(map(_holds_tensors, value)):
            waiting += reversed([((*path, index), item) for index, item in enumerate(value)])
        else:
            yield path, plain_value(value)
    raise ValueError("it is nested without end")


def _read_value(place: Place, value: Any) -> Any:
    with parsing(place):
        return plain(value)


def _read_file(place: Place) -> tuple[Contents, dict[str, Pieces | CheckpointError]]:
    """The file's own values, and its share of each tensor or the reason why that cannot be placed."""
    with parsing(place):
        archive = Archive(place)
        if not isinstance(archive.root, dict):
            raise CheckpointError(
                f"{place} holds a {class_name(archive.root)} in place of a state dict, which is unsupported. "
                "Nothing in the file was run. Save `model.state_dict()`, not the model itself."
            )
        contents = Contents(place, "torch.save", digest=archive.digest)
        tensors: dict[str, Pieces | CheckpointError] = {}
        for path, value in _leaves(archive.root):
            key = ".".join(map(str, path))
            contents.paths[key] = path
            try:
                pieces = pieces_of(value)
            except Exception as error:
                tensors[key] = damaged(place, f"{key} cannot be placed ({cause(error)})")
                continue
            if pieces:
                tensors[key] = pieces
            elif _holds_tensors(value) or _is_foreign(path, value):
                contents.foreign[key] = class_name(value)
            else:
                contents.values[key] = partial(_read_value, place, value)
        return contents, tensors


def read_torch_files(files: list[Place], names: str | None = None) -> Contents:
    """Join files that hold different tensors, or different shards of the same ones.

    `names` is the pattern of per-rank files, with `{}` for the rank.
    """
    with collector_paused():
        read = parallel_map(_read_file, files, waits=not files[0].local)
    where = files[0] if len(files) == 1 else files[0].parent
    contents = Contents(where, "torch.save", digest=digest_of(own.digest for own, _ in read))
    contents.keeps_order, contents.shard_files = True, files
    shares: dict[str, list[Pieces]] = {}
    unreadable: dict[str, Unreadable] = {}
    for own, _ in reversed(read):  # the first rank's values prevail
        contents.values |= own.values
        contents.paths |= own.paths
        contents.foreign |= own.foreign
    for _, tensors in read:
        for key, pieces in tensors.items():
            if isinstance(pieces, Pieces):
                shares.setdefault(key, []).append(pieces)
            else:
                unreadable.setdefault(key, Unreadable(pieces))
    needed = max((pieces[0].world_size or 1 for pieces in shares.values()), default=1)
    if names:
        contents.format, contents.world_size = "per-rank torch.save", max(needed, len(files))
        check_ranks(files[0].parent, names, contents.world_size)
    for key, pieces_by_rank in shares.items():
        contents.tensors[key] = readable_or_not(files[0], partial(_join, key, pieces_by_rank, contents))
    contents.tensors |= unreadable
    return contents


def read_unsharded(file: Place) -> Contents:
    """One rank's file by itself: its values and its whole tensors, without the shards that need the other ranks."""
    with collector_paused():
        contents, tensors = _read_file(file)
    for key, pieces in tensors.items():
        if isinstance(pieces, Pieces) and pieces.world_size is None:
            contents.tensors[key] = readable_or_not(file, partial(_join, key, [pieces], contents))
    return contents


def check_ranks(folder: Place, names: str, world_size: int) -> None:
    if world_size > MAX_RANKS:
        raise CheckpointError(f"The files in {folder} claim {world_size:,} ranks, which no run has. {COPY_AGAIN}")
    if absent := [rank for rank in range(world_size) if names.format(rank) not in folder.entries]:
        raise missing_files(folder, [names.format(rank) for rank in absent], world_size, absent)


def _join(key: str, shares: list[Pieces], contents: Contents) -> Stored:
    first, sharded = shares[0], shares[0].world_size is not None
    is_uniform = all((share.shape, share.element) == (first.shape, first.element) for share in shares)
    if not is_uniform and not sharded:
        contents.ragged.add(key)
        shares = [first]
    elif not is_uniform:
        raise CheckpointError(
            f"The ranks in {contents.place} disagree on the shape or dtype of {key}, so their files come from "
            "different runs. Put one save's files in a folder of their own."
        )
    parts = [part for share in shares for part in share.parts]
    path = None if sharded else contents.paths[key]
    chunks = _SavedChunks([saved for _, saved in parts], path, contents.place.store.block_bytes)
    starts, sizes = [starts for starts, _ in parts], [saved.sizes for _, saved in parts]
    return Stored(key, first.shape, first.element, starts, sizes, chunks, contents.place)
