"""A store made of every rank's files, for checkpoints that each node saved to its own disk."""

import posixpath
import uuid
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.file_names import SHARD_FILE
from fsdp_convert.distributed.peers import Peers, version_of
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import FileVersion, Listing, Store, scatter

_SAMPLE_BYTES = 1 << 16


class PeerStore(Store):
    """One snapshot of the files of all nodes, under the first rank's paths. It can be sent to the other ranks.

    A file's holder is the first rank that has it whole, and outside the checkpoint the first rank. Another rank reads
    it from its own disk only if it sees that very file: the same path on another node can hold anything.
    """

    def __init__(self, peers: Peers, name: str | None = None) -> None:
        super().__init__()
        self._peers, self._name = peers, name or uuid.uuid4().hex
        self._local = peers.local_store(self._name)
        self._copies: dict[str, dict[FileVersion, int]] = {}  # each distinct copy of a file, and its first rank
        self._sources: dict[str, int] = {}
        if name is None:
            weakref.finalize(self, peers.dropped.append, self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_this_rank, (self._name,), {"_listings": self._listings, "_copies": self._copies}

    def snapshot(self) -> Store:
        self._peers.forget_dropped()
        return PeerStore(self._peers)

    def scan(self, folder: str) -> Listing:
        listing: Listing = {}
        copies: dict[str, dict[FileVersion, int]] = {}
        for rank, versions in self._peers.listings(self._name, folder).items():
            for name, version in versions.items():
                listing[name] = max(version.size, listing.get(name) or 0) if version else listing.get(name)
                if version:
                    copies.setdefault(posixpath.join(folder, name), {}).setdefault(version, rank)
        self._copies = copies | self._copies
        return listing

    def label(self, path: str) -> str:
        return self._local.label(path)

    def local_path(self, path: str) -> Path | None:
        return Path(self._peers.own_path(path)) if self._source(path) == self._peers.rank else None

    def version(self, path: str) -> FileVersion | None:
        self.listing(posixpath.dirname(path))
        return self._holder(path)[0]

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._read_from(self._source(path), path, offset, buffers)

    def hold(self, paths: Iterable[str]) -> bool:
        by_holder: dict[int, list[str]] = {}
        for path in paths:
            self.listing(posixpath.dirname(path))
            by_holder.setdefault(self._holder(path)[1], []).append(path)
        are_held = [self._peers.hold(rank, self._name, own) for rank, own in by_holder.items()]
        return all(are_held)

    def check_unchanged(self) -> None:
        self._local.check_unchanged()
        for rank in set(self._sources.values()) - {self._peers.rank}:
            self._peers.check_unchanged(rank, self._name)

    def close_files(self) -> None:
        self._local.close_files()
        self._peers.close_files(self._name)

    def _holder(self, path: str) -> tuple[FileVersion | None, int]:
        """The longest copy of a file, and the rank that has it."""
        return max(self._copies.get(path, {}).items(), key=lambda copy: copy[0].size, default=(None, 0))

    def _source(self, path: str) -> int:
        """The rank from whose disk this one reads a file."""
        if path not in self._sources:
            own = version_of(self._peers.own_path(path))
            if self._peers.rank or own is None:
                self.listing(posixpath.dirname(path))
            self._require_alike(path, self._copies.get(path, {}))
            version, holder = self._holder(path)
            self._sources[path] = self._peers.rank if own and own == version else holder
        return self._sources[path]

    def _require_alike(self, path: str, copies: dict[FileVersion, int]) -> None:
        """Compare samples of a shard's copies, since one left by an earlier run has the right name and checksums."""
        if len(copies) < 2 or not SHARD_FILE.fullmatch(Path(path).name):
            return
        size = min(version.size for version in copies)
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
        if rank == self._peers.rank:
            self._local.read_into(self._peers.own_path(path), offset, buffers)
        else:
            data = self._peers.read(rank, self._name, path, offset, sum(map(len, buffers)))
            scatter(memoryview(data), buffers, self.label(path))


def _on_this_rank(name: str) -> PeerStore:
    return PeerStore(Peers.current, name)
