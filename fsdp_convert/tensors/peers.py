"""A store made of every rank's files, for checkpoints that each node saved to its own disk."""

import itertools
import json
import os
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_convert.errors import CheckpointError
from fsdp_convert.tensors.remote import absolute, is_url
from fsdp_convert.tensors.store import Listing, LocalStore, Store, scatter

_REQUEST_BYTES = 8192  # holds any path
_DEPTH = 4
_PART = re.compile(r"(pytorch_model(_fsdp)?|optimizer)_\d+")
_current: list["PeerStore"] = []


def _this_ranks_store() -> "PeerStore":
    return _current[-1]


class PeerStore(Store):
    """Paths are the first rank's. Each rank finds those under the checkpoint in its own checkpoint folder."""

    def __init__(self, checkpoint: str | None, control: Any, traffic: Any) -> None:
        super().__init__()
        self._local, self._traffic = LocalStore(), traffic
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._own_root = _root(checkpoint)
        views = self._gather((socket.gethostname(), self._own_root, _identity(self._own_root)), control)
        self._root: str = views[0][1]
        # One rank lists each distinct folder, since a thousand scans of one folder would stall a shared file system.
        trees = self._gather(self._tree() if views.index(views[self._rank]) == self._rank else {}, control)
        self._union: dict[str, Listing] = {}
        self._holders: dict[str, int] = {}
        for lister, tree in enumerate(trees):
            for folder, listing in tree.items():
                known = self._union.setdefault(self._root + folder, {})
                for name, size in listing.items():
                    if name not in known or (size or 0) > (known[name] or 0):
                        known[name], self._holders[f"{self._root}{folder}/{name}"] = size, lister
        own_tree = trees[views.index(views[self._rank])]
        self._here = {
            f"{self._root}{folder}/{name}": size == self._union[self._root + folder][name]
            for folder, listing in own_tree.items()
            for name, size in listing.items()
        }
        self._tags = itertools.count()
        _current[:] = [self]
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()

    def __reduce__(self) -> tuple[Any, ...]:
        return _this_ranks_store, ()

    def _gather(self, value: Any, control: Any) -> list[Any]:
        values: list[Any] = [None] * self._size
        dist.all_gather_object(values, value, group=control)
        return values

    def _tree(self) -> dict[str, Listing]:
        tree, waiting = {}, [""] if self._own_root else []
        while waiting:
            folder = waiting.pop()
            tree[folder] = self._local.scan(self._own_root + folder)
            if folder.count("/") < _DEPTH:
                waiting += [f"{folder}/{name}" for name, size in tree[folder].items() if size is None]
        return tree

    def scan(self, folder: str) -> Listing:
        return self._union[folder] if folder in self._union else self._local.scan(folder)

    def label(self, path: str) -> str:
        return self._local.label(path)

    def _own_path(self, path: str) -> str | None:
        if path in self._holders:
            return self._own_root + path[len(self._root) :] if self._here.get(path) else None
        if path not in self._here:
            self._here[path] = self._rank == 0 or Path(path).exists()
        return path if self._here[path] else None

    def local_path(self, path: str) -> Path | None:
        own = self._own_path(path)
        return Path(own) if own else None

    def check_unchanged(self) -> None:
        self._local.check_unchanged()

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if own := self._own_path(path):
            return self._local.read_into(own, offset, buffers)
        holder, length, tag = self._holders.get(path, 0), sum(map(len, buffers)), 1 + next(self._tags) % (1 << 30)
        reply = torch.empty(1 + length, dtype=torch.uint8)
        arrival = dist.irecv(reply, holder, group=self._traffic, tag=tag)
        self._ask(holder, [path, offset, length, tag])
        assert arrival is not None
        arrival.wait()
        if not reply[0]:
            raise CheckpointError(
                f"{self.label(path)} could not be read by rank {holder}, the only one that holds it. "
                "Check that it is still on that node, whole and readable."
            )
        return scatter(reply.numpy().data[1:], buffers, self.label(path))

    def _ask(self, rank: int, request: Any) -> None:
        text = bytearray(json.dumps(request).encode().ljust(_REQUEST_BYTES))
        dist.send(torch.frombuffer(text, dtype=torch.uint8), rank, group=self._traffic, tag=0)

    def _serve(self) -> None:
        with suppress(RuntimeError):  # a dead peer is reported by the group
            while self._size > 1:
                text = torch.empty(_REQUEST_BYTES, dtype=torch.uint8)
                asker = dist.recv(text, group=self._traffic, tag=0)
                if (request := json.loads(text.numpy().tobytes())) is None:
                    return
                threading.Thread(target=self._answer, args=(asker, *request), daemon=True).start()

    def _answer(self, asker: int, path: str, offset: int, length: int, tag: int) -> None:
        reply = torch.zeros(1 + length, dtype=torch.uint8)
        with suppress(CheckpointError):
            self._local.read_into(self._own_path(path) or path, offset, [reply.numpy().data[1:]])
            reply[0] = 1
        with suppress(RuntimeError):
            dist.send(reply, asker, group=self._traffic, tag=tag)

    def close(self) -> None:
        if self._size > 1:
            self._ask((self._rank + 1) % self._size, None)
        self._server.join()


def _root(checkpoint: str | None) -> str:
    """The folder that holds all of the checkpoint, whichever part of it was named."""
    if checkpoint is None or is_url(checkpoint):
        return ""
    path = Path(absolute(checkpoint))
    path = path.parent if path.is_file() or path.suffix in (".distcp", ".bin", ".pt") else path
    return str(path.parent if _PART.fullmatch(path.name) else path)


def _identity(folder: str) -> tuple[int, int] | None:
    """Tells apart containers that share a host name and a path, but not the folder."""
    try:
        status = os.stat(folder)  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino
