"""Where to sample a checkpoint: which stored tensors first, and which small boxes (windows) of their chunks."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar
from zlib import crc32

from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.stored import Stored

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

WINDOW_NUMEL = 512
_GOLDEN = 0.618  # a window at a round position could fall on the few rows that a permutation leaves in place
_MOST_CHUNKS = 100_000  # that are looked up in search of files, since some files hold no weights


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def kind_of(name: str) -> str:
    """A tensor's name without its layer and expert numbers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def varied_order(tensors: Iterable[Stored]) -> list[Stored]:
    """One tensor of each kind, the smallest matrix first, then a second of each kind, and so on.

    Layers come in a fixed shuffled order, so that every stage of a pipeline-parallel run appears early.
    """
    seen: Counter[str] = Counter()

    def rank(tensor: Stored) -> tuple[int, bool, int]:
        seen[kind := kind_of(tensor.name)] += 1
        return seen[kind], len(tensor.shape) < 2, tensor.numel

    return sorted(sorted(tensors, key=lambda tensor: crc32(tensor.name.encode(errors="replace"))), key=rank)


def windows(chunk: Box, count: int, *, by_columns: bool = False) -> Iterator[Box]:
    """Up to `count` disjoint windows, spread over a chunk. Chunks of one shape have theirs in the same positions."""
    dims, sizes, room = list(range(len(chunk.sizes))), list(chunk.sizes), WINDOW_NUMEL
    if by_columns:
        dims[-2:] = reversed(dims[-2:])
    for dim in reversed(dims):
        sizes[dim] = min(sizes[dim], room)
        room //= sizes[dim]
    grid = [whole // size for whole, size in zip(chunk.sizes, sizes)]
    count = min(count, math.prod(grid))
    for number in range(count):
        cell, starts = int((number + _GOLDEN) / count * math.prod(grid)), list(chunk.starts)
        for dim in reversed(dims):
            cell, position = divmod(cell, grid[dim])
            starts[dim] += position * sizes[dim]
        yield Box(tuple(starts), tuple(sizes))


class Coverage:
    """Tracks which shard files still need a sample. One sound chunk clears its file, since files go astray whole."""

    def __init__(self, file_count: int) -> None:
        self.cleared: set[Place] = set()
        self._file_count, self._looked_up, self._given_up = file_count, 0, 0
        self._most_tries = 8 if file_count <= 64 else 4  # tensors that are sampled for the sake of one file
        self._tries: Counter[Place] = Counter()

    def is_wanted(self, tensor: Stored) -> bool:
        """Whether the tensor is sharded, and has a chunk in a file that is not cleared and may be tried again."""
        if len(self.cleared) + self._given_up >= self._file_count or self._looked_up > _MOST_CHUNKS:
            return False
        files = [tensor.file(chunk) for chunk in range(len(tensor.cuts))]
        self._looked_up += len(files)
        wanted = {file for file in files if file not in self.cleared and self._tries[file] < self._most_tries}
        self._tries.update(wanted)
        self._given_up += sum(self._tries[file] == self._most_tries for file in wanted)
        return bool(wanted) and len(files) > 1
