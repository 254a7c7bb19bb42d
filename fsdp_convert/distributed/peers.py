"""Each rank's service of its own node's files to the other ranks."""

import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, OPTIMIZER_FOLDER, WEIGHT_SUFFIXES
from fsdp_convert.distributed.exchange import Exchange
from fsdp_convert.distributed.monitor import Monitor
from fsdp_convert.storage.remote import absolute, is_url
from fsdp_convert.storage.store import FileVersion, LocalStore, local_version, parallel_map


class Peers:
    """Lists and reads files on any node. Paths are the first rank's.

    Each rank finds the paths under the first rank's checkpoint folder in the folder that it was given itself. One rank
    serves each distinct folder, and keeps a `LocalStore` for each snapshot, which requests call by its name.
    """

    current: "Peers"  # what a `PeerStore` that is sent to this rank attaches to

    def __init__(
        self, checkpoint: str, gather: Callable[[Any], list[Any]], process_group: Any, monitor: Monitor
    ) -> None:
        self.rank, self._own_root = dist.get_rank(), _root(checkpoint)
        views = gather((socket.gethostname(), self._own_root, _identity(self._own_root)))
        self._root: str = views[0][1]
        self._servers = sorted(views.index(view) for view in set(views) if view[1] or view == views[0])
        self._monitor, self._lock = monitor, threading.Lock()
        self._stores: dict[str, LocalStore] = {}
        self.dropped: list[str] = []  # snapshots that were garbage collected
        verbs = (self._list, self._read, self._hold, self._check_unchanged, self._close_files, self._forget)
        self._exchange = Exchange(process_group, verbs, monitor.check)
        Peers.current = self

    def close(self) -> None:
        self._exchange.close()
        self._stores.clear()

    def own_path(self, path: str) -> str:
        return self._own_root + path[len(self._root) :] if self._is_in_checkpoint(path) else path

    def local_store(self, snapshot: str) -> LocalStore:
        return self._stores.setdefault(snapshot, LocalStore()) if self.rank in self._servers else LocalStore()

    def listings(self, snapshot: str, folder: str) -> dict[int, dict[str, FileVersion | None]]:
        """What each node has in a folder now, by the rank that serves it. None stands for a subfolder."""
        ranks = self._servers if self._is_in_checkpoint(folder) else [0]
        return dict(zip(ranks, self._ask_each(ranks, self._list, snapshot, folder)))

    def read(self, rank: int, snapshot: str, path: str, offset: int, length: int) -> bytearray:
        return self._exchange.ask(rank, self._read, snapshot, path, offset, length)

    def hold(self, rank: int, snapshot: str, paths: list[str]) -> bool:
        return self._exchange.ask(rank, self._hold, snapshot, paths)

    def check_unchanged(self, rank: int, snapshot: str) -> None:
        self._exchange.ask(rank, self._check_unchanged, snapshot)

    def close_files(self, snapshot: str) -> None:
        if not self._monitor.failure:  # otherwise the request would raise, and cut a clean-up short
            self._ask_each(self._servers, self._close_files, snapshot)

    def forget_dropped(self) -> None:
        """Free the dropped snapshots on every node. A finalizer could run anywhere, so it must not send requests."""
        with self._lock:
            snapshots = [self.dropped.pop() for _ in range(len(self.dropped))]
        if snapshots:
            self._ask_each(self._servers, self._forget, snapshots)

    def _is_in_checkpoint(self, path: str) -> bool:
        return bool(self._root) and f"{path}/".startswith(f"{self._root}/")

    def _ask_each(self, ranks: list[int], verb: Callable[..., Any], *arguments: Any) -> list[Any]:
        return parallel_map(lambda rank: self._exchange.ask(rank, verb, *arguments), ranks, waits=len(ranks) > 1)

    def _list(self, snapshot: str, folder: str) -> dict[str, FileVersion | None]:
        own = self.own_path(folder)
        entries = self.local_store(snapshot).scan(own)
        versions = {name: None if size is None else version_of(f"{own}/{name}") for name, size in entries.items()}
        return {name: version for name, version in versions.items() if version or entries[name] is None}

    def _read(self, snapshot: str, path: str, offset: int, length: int) -> bytearray:
        self.local_store(snapshot).read_into(self.own_path(path), offset, [memoryview(data := bytearray(length))])
        return data

    def _hold(self, snapshot: str, paths: list[str]) -> bool:
        return self.local_store(snapshot).hold(map(self.own_path, paths))

    def _check_unchanged(self, snapshot: str) -> None:
        self.local_store(snapshot).check_unchanged()

    def _close_files(self, snapshot: str) -> None:
        self.local_store(snapshot).close_files()

    def _forget(self, snapshots: list[str]) -> None:
        for snapshot in snapshots:
            self._stores.pop(snapshot, None)


def version_of(path: str) -> FileVersion | None:
    """A stamp that is the same on all nodes that share the file."""
    return local_version(status) if (status := _status(path)) else None


def _root(checkpoint: str) -> str:
    """The folder that holds all of the checkpoint, whichever part was named. That part may be on another node."""
    if is_url(checkpoint):
        return ""
    path = Path(absolute(checkpoint))
    is_file = path.name.endswith((*WEIGHT_SUFFIXES, ".distcp", ".metadata", ".json")) or path.is_file()
    path = path.parent if is_file else path
    is_part = MODEL_FOLDER.fullmatch(path.name) or OPTIMIZER_FOLDER.fullmatch(path.name)
    return str(path.parent if is_part else path)


def _status(path: str) -> os.stat_result | None:
    try:
        return Path(path).stat()
    except OSError:
        return None


def _identity(folder: str) -> tuple[int, int] | None:
    """Tells apart containers that share a host name and a path, but not the folder."""
    return (status.st_dev, status.st_ino) if (status := _status(folder)) else None
