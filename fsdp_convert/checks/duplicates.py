"""Shard files that are copies of each other. This needs no base, so it also guards `--raw` and adapters."""

import copy
from collections.abc import Iterator
from contextlib import suppress

from fsdp_convert import thresholds
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import Unsupported
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import FLOATS, raw_bytes
from fsdp_convert.tensors.sampling import FileQuota, grouped, sample, varied_order
from fsdp_convert.tensors.stored import Stored

Twins = tuple[tuple[Place, ...], list[str]]  # files that hold the same values, and the tensors that show it

_BLOCKS, _BLOCK_BYTES = 8, 4096
_MOST_TENSORS = 2048
_TENSORS_PER_FILE, _SAMPLE_NUMEL = 6, 512


def check_duplicates(tensors: list[Stored], file_count: int, notes: Notes) -> None:
    """Refuse a file that was copied over others.

    It is only a warning if a single tensor shows it, or if several sets of files repeat, as equal seeds can make them.
    """
    ordered = varied_order(tensor for tensor in tensors if tensor.dtype in FLOATS and tensor.shape and tensor.numel)
    if not (found := [*_with_equal_chunks(ordered, file_count), *_with_equal_bytes(ordered)]):
        return
    (files, names), *others = found
    finding = (
        f"{some(file.name for file in files)} in {files[0].parent} hold the same values for different parts of the "
        f"model ({some(names, 2)})"
    )
    if len(names) > 1 and all(set(more) == set(files) for more, _ in others):
        raise CheckpointError(
            f"{finding}, so one rank's file was copied over another's. Copy the checkpoint again from where it was "
            "written, or use another step. If they are equal by design, pass --skip-check duplicates."
        )
    notes.add("warning", "duplicate-shards", f"{finding}. If one was copied over another, the model is wrong")


def _with_equal_chunks(tensors: list[Stored], file_count: int) -> list[Twins]:
    """Files whose chunks are equal in every sharded tensor that is sampled."""
    quota, distinct = FileQuota(file_count, _TENSORS_PER_FILE), set[Place]()
    equal_in: dict[tuple[Place, ...], list[str]] = {}
    for tensor in filter(quota.takes, (tensor for tensor in tensors if len(tensor.cuts) > 1)):
        for files in _equal_chunks(copy.copy(tensor)):  # the copy takes along whatever sampling opens
            if len(files) == 1:
                distinct.update(files)
                quota.done.update(files)
            else:
                equal_in.setdefault(files, []).append(tensor.name)
    return [(files, names) for files, names in equal_in.items() if distinct.isdisjoint(files)]


def _with_equal_bytes(tensors: list[Stored]) -> Iterator[Twins]:
    """Equal files that should each hold several whole tensors, as ranks share out an adapter. One could be a tie."""
    held: dict[Place, list[Stored]] = {}
    for tensor in tensors[:_MOST_TENSORS]:
        if len(tensor.cuts) == 1:
            held.setdefault(tensor.file(0), []).append(tensor)
    for same_size in grouped((file for file in held if len(held[file]) > 1), lambda file: file.size).values():
        for files in grouped(same_size, _blocks).values() if len(same_size) > 1 else ():
            candidates = held[files[-1]] if len(files) > 1 else []
            names = [tensor.name for tensor in candidates if _must_differ(copy.copy(tensor), Box.whole(tensor.shape))]
            if len(names) > 1:
                yield tuple(sorted(files, key=lambda file: file.name)), names


def _blocks(file: Place) -> bytes:
    length = min(file.size, _BLOCK_BYTES)
    return b"".join(file.read((file.size - length) * step // (_BLOCKS - 1), length) for step in range(_BLOCKS))


def _equal_chunks(tensor: Stored) -> Iterator[tuple[Place, ...]]:
    """The files of each set of equal chunks, and of each chunk that equals no other."""
    groups: dict[object, list[tuple[Place, Box]]] = {}
    with suppress(Unsupported):  # an adapter converts beside frozen weights of a class that cannot be read
        for number, chunk in enumerate(tensor.boxes()):
            values = raw_bytes(sample(tensor, chunk, _SAMPLE_NUMEL)).tobytes()
            groups.setdefault((chunk.sizes, tensor.checksum(number), values), []).append((tensor.file(number), chunk))
    for group in groups.values():
        if len(group) == 1 or _must_differ(tensor, group[0][1]):
            yield tuple(dict.fromkeys(file for file, _ in group))


def _must_differ(tensor: Stored, chunk: Box) -> bool:
    """False for a chunk that is constant or repeats one row, as many initialisations do."""
    if sample(tensor, chunk, _SAMPLE_NUMEL).unique().numel() < thresholds.DISTINCT_VALUES:
        return False
    if len(chunk.sizes) == 1 or chunk.sizes[0] == 1:
        return True
    first, second = (sample(tensor, chunk.along(0, chunk.starts[0] + row, 1), _SAMPLE_NUMEL) for row in (0, 1))
    return not first.equal(second)
