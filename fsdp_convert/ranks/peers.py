"""A store made of every rank's files, for checkpoints that each node saved to its own disk."""

import os
import re
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_convert.errors import CheckpointError
from fsdp_convert.ranks.exchange import Exchange
from fsdp_convert.storage.remote import absolute, is_url
from fsdp_convert.storage.store import Listing, LocalStore, Store, scatter

Stamp = tuple[int, int]  # a file's size and time of change, alike for all who share the file
Tree = dict[str, dict[str, Stamp | None]]  # by folder below the root, each file's stamp, and None for each folder

_DEPTH = 4
_SAMPLE_BYTES = 1 << 16
_FILE = re.compile(r".*\.(distcp|metadata|bin|pth?|safetensors|json)")
_PART = re.compile(r"(pytorch_model(_fsdp)?|optimizer)_\d+")
_ONE_RANKS = re.compile(r".*\.distcp|.*rank_?\d+\.\w+|shard-.*")
_current: list["PeerStore"] = []


def _this_ranks_store() -> "PeerStore":
    return _current[-1]


class PeerStore(Store):
    """Paths are the first rank's. Each rank finds those under the checkpoint in its own checkpoint folder.

    A file's holder is the first rank that has it whole, and outside the checkpoint the first rank. Another rank reads
    it from its own disk only if it sees that very file: the same path on another node can hold anything.
    """

    def __init__(self, checkpoint: str | None, gather: Callable[[Any], list[Any]], traffic: Any) -> None:
        super().__init__()
        self._local, self._rank = LocalStore(), dist.get_rank()
        self._own_root = _root(checkpoint)
        views = gather((socket.gethostname(), self._own_root, _identity(self._own_root)))
        self._root: str = views[0][1]
        # One rank lists each distinct folder, since a thousand scans of one folder would stall a shared file system.
        trees: list[Tree] = gather(self._tree() if views.index(views[self._rank]) == self._rank else {})
        self._union: dict[str, Listing] = {}
        self._copies: dict[str, dict[Stamp, int]] = {}  # each distinct copy of a file, and the first rank that has it
        for lister, tree in enumerate(trees):
            for folder, stamps in tree.items():
                listing = self._union.setdefault(self._root + folder, {})
                for name, stamp in stamps.items():
                    listing[name] = max(stamp[0], listing.get(name) or 0) if stamp else listing.get(name)
                    if stamp:
                        self._copies.setdefault(f"{self._root}{folder}/{name}", {}).setdefault(stamp, lister)
        self._sources: dict[str, int] = {}
        self._exchange = Exchange(traffic, {"read": self._answer_read, "stamp": self._answer_stamp})
        _current[:] = [self]

    def __reduce__(self) -> tuple[Any, ...]:
        return _this_ranks_store, ()

    def _tree(self) -> Tree:
        tree: Tree = {}
        waiting = [""] if self._own_root else []
        while waiting:
            folder = waiting.pop()
            listing = self._local.scan(self._own_root + folder)
            tree[folder] = {
                name: None if size is None else _stamp(f"{self._own_root}{folder}/{name}")
                for name, size in listing.items()
            }
            if folder.count("/") < _DEPTH:
                waiting += [f"{folder}/{name}" for name, size in listing.items() if size is None]
        return tree

    def scan(self, folder: str) -> Listing:
        return self._union[folder] if folder in self._union else self._local.scan(folder)

    def label(self, path: str) -> str:
        return self._local.label(path)

    def local_path(self, path: str) -> Path | None:
        return Path(self._own(path)) if self._source(path) == self._rank else None

    def check_unchanged(self) -> None:
        self._local.check_unchanged()

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._read_from(self._source(path), path, offset, buffers)

    def close(self) -> None:
        self._exchange.close()

    def _own(self, path: str) -> str:
        return self._own_root + path[len(self._root) :] if path in self._copies else path

    def _source(self, path: str) -> int:
        """The rank from whose disk this one reads a file."""
        if path not in self._sources:
            if copies := self._copies.get(path):
                self._require_alike(path, copies)
                stamp = max(copies, key=lambda stamp: stamp[0])
                holder, is_here = copies[stamp], _stamp(self._own(path)) == stamp
            else:
                holder, is_here = 0, self._rank == 0 or self._ask(0, "stamp", path, 0, 16) == _packed(_stamp(path))
            self._sources[path] = self._rank if is_here else holder
        return self._sources[path]

    def _require_alike(self, path: str, copies: dict[Stamp, int]) -> None:
        """A shard left by an earlier run has the right name, size and checksums."""
        if len(copies) == 1 or not _ONE_RANKS.fullmatch(Path(path).name):
            return
        size = min(size for size, _ in copies)
        length = min(size, _SAMPLE_BYTES)
        offsets = {(size - length) * part // 4 for part in range(5)} if size else ()
        first, *others = copies.values()
        for other in others:
            if any(self._sample(first, path, at, length) != self._sample(other, path, at, length) for at in offsets):
                raise CheckpointError(
                    f"{self.label(path)} is on the nodes of ranks {first} and {other}, with different contents. One "
                    "is probably left from an earlier run: move the older copy away, and run again."
                )

    def _sample(self, rank: int, path: str, offset: int, length: int) -> bytearray:
        self._read_from(rank, path, offset, [memoryview(sample := bytearray(length))])
        return sample

    def _read_from(self, rank: int, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if rank == self._rank:
            self._local.read_into(self._own(path), offset, buffers)
        else:
            scatter(self._ask(rank, "read", path, offset, sum(map(len, buffers))), buffers, self.label(path))

    def _ask(self, rank: int, verb: str, path: str, offset: int, length: int) -> memoryview:
        if (answer := self._exchange.ask(rank, verb, [path, offset], length)) is None:
            raise CheckpointError(
                f"{self.label(path)} could not be read by rank {rank}, which holds it. "
                "Check that it is still on that node, whole, readable and no longer being written."
            )
        return answer

    def _answer_read(self, answer: memoryview, path: str, offset: int) -> None:
        self._local.read_into(self._own(path), offset, [answer])

    def _answer_stamp(self, answer: memoryview, path: str, offset: int) -> None:
        answer[:] = _packed(_stamp(path))


def _root(checkpoint: str | None) -> str:
    """The folder that holds all of the checkpoint, whichever part was named. That part may be on another node."""
    if checkpoint is None or is_url(checkpoint):
        return ""
    path = Path(absolute(checkpoint))
    path = path.parent if _FILE.fullmatch(path.name) or path.is_file() else path
    return str(path.parent if _PART.fullmatch(path.name) else path)


def _status(path: str) -> os.stat_result | None:
    try:
        return Path(path).stat()
    except OSError:
        return None


def _identity(folder: str) -> tuple[int, int] | None:
    """Tells apart containers that share a host name and a path, but not the folder."""
    return (status.st_dev, status.st_ino) if (status := _status(folder)) else None


def _stamp(path: str) -> Stamp:
    return (status.st_size, status.st_mtime_ns) if (status := _status(path)) else (0, 0)


def _packed(stamp: Stamp) -> bytes:
    return b"".join(number.to_bytes(8, "little", signed=True) for number in stamp)
