"""A stage: where an output is written and verified before it is published, on any kind of storage.

WORK/owner-*               the marker and heartbeat of the run that owns it. Its ranks look for that marker too.
WORK/KEY/output/           the files, under the key of the plan that they come from
WORK/KEY/finished/*.crc32  the checksum of each shard that a later run with that key need not write again
WORK/publishing.json       the journal, present while files replace the destination's one by one
"""

import json
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from zlib_ng.zlib_ng import crc32

from fsdp_convert.checkpoint.file_names import in_arrival_order
from fsdp_convert.distributed.interrupt import uninterrupted
from fsdp_convert.errors import ConversionError, OutputError
from fsdp_convert.messages import counted, some
from fsdp_convert.publish import owner
from fsdp_convert.publish.protection import Replacement, files_under
from fsdp_convert.publish.record import RECORD, Record, file_entry, file_fault, file_faults
from fsdp_convert.storage.remote import RemoteStore
from fsdp_convert.storage.store import Place

NOT_EMPTY = b"\n"  # mountpoint-s3 uploads an empty file in the background, and refuses to delete it meanwhile

_log = logging.getLogger(__name__)


def client_of(place: Place) -> Any:
    return place.store.files if isinstance(place.store, RemoteStore) else fsspec.filesystem("file")


def make_parent(file: Place) -> None:
    if not client_of(file).async_impl:  # object stores have no folders, and s3fs would create the bucket
        client_of(file).makedirs(file.parent.path, exist_ok=True)


def put_file(file: Place, data: bytes) -> None:
    """Write a small file, on a disk or in a bucket."""
    make_parent(file)
    client_of(file).pipe_file(file.path, data)


def _size_and_time(file: Place) -> str:
    return f"{file.size} {file.modified}"


class Stage(ABC):
    """One run at a time uses a stage. It finishes or undoes what a killed run left there.

    `key` is equal for two runs only if they would write the same bytes. `label` is the output as the user named it.
    """

    JOURNAL = "publishing.json"
    local_files: int | None = None
    moves_by_copying = False  # a file that is being moved is then in both places for a while

    def __init__(self, label: str, destination: Place, work: Place, key: str) -> None:
        self.label, self.destination, self.work, self.key = label, destination, work, key
        self._files = client_of(destination)
        self._marker = work / owner.new_marker()
        self._home = work / key
        self.folder = self._home / "output"
        self._journal = work / self.JOURNAL
        self.reusable: set[str] = set()  # the shards that an interrupted run with this key finished
        self._is_open = False

    @abstractmethod
    def reporting(self) -> AbstractContextManager[None]:
        """Turns the storage's own errors into an `OutputError`."""

    @abstractmethod
    def workspace(self) -> AbstractContextManager[Path]: ...

    @abstractmethod
    def deliver(self, file: Path, name: str, check: Callable[[], None]) -> None: ...

    @abstractmethod
    def _move(self, moves: list[tuple[Place, Place]]) -> None:
        """Give each file a new name that is free, in any order."""

    @abstractmethod
    def require_room(self, sizes: dict[str, int]) -> None:
        """Refuse if files of these sizes would not fit."""

    def _discard_unfinished(self, source: Place, target: Place) -> None:  # noqa: B027
        """Remove what a move that was cut short has left of its target."""

    def _remove(self, file: Place) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(file.path)

    def _remove_folder(self, folder: Place) -> None:
        """Remove a folder, if it is there and empty."""
        if not self._files.async_impl:
            with suppress(OSError):
                self._files.rmdir(folder.path)

    def _prune(self, folder: Place) -> None:
        """Remove the empty folders below a folder."""
        if not self._files.async_impl:
            for path in sorted(self._files.find(folder.path, withdirs=True), reverse=True):
                self._remove_folder(Place(folder.store, path))

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Own the stage within the block. It is refused, and left as it is, while another run owns it."""
        with self.reporting():
            abandoned = owner.wait_until_abandoned(self.work, self.label)
        stopping = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=[stopping], name=self._marker.name, daemon=True)

        def release() -> None:
            stopping.set()
            heartbeat.join()
            with suppress(ConversionError), self.reporting():
                self._remove(self._marker)
                self._remove_folder(self.work)

        heartbeat.start()
        try:
            with self.reporting():
                put_file(self._marker, NOT_EMPTY)
                if not all(name.startswith(self._marker.name) for name in owner.owners_files(self.work) - abandoned):
                    raise owner.in_use(self.label)  # another run came at the same moment
                for name in abandoned:  # an owner that was only frozen can then no longer publish
                    self._remove(self.work / name)
            yield
        finally:
            uninterrupted(release)

    def _beat(self, stopping: threading.Event) -> None:
        """Show other machines that the owner is alive, for as long as no other run has taken the stage over."""
        stopping.wait(owner.HEARTBEAT_SECONDS)
        while not stopping.is_set():
            file = self.work / f"{self._marker.name}.{time.monotonic_ns()}"
            with suppress(ConversionError), self.reporting():
                if self.is_visible():
                    put_file(file, NOT_EMPTY)
            stopping.wait(owner.HEARTBEAT_SECONDS)
            with suppress(ConversionError), self.reporting():
                self._remove(file)

    def open(self) -> None:
        """Clear the stage of all but the finished shards of this plan."""
        with self.reporting():
            kept = self._clean_up(lambda key: key == self.key)
        self.reusable = {path.removeprefix(f"{self.key}/output/") for path in kept}
        self._is_open = True

    def close(self, *, keep_finished: bool) -> None:
        """Clear the stage, or all of it but the shards that a later run could use."""
        if not self.is_visible():
            return  # a later run has taken it over
        with suppress(ConversionError), self.reporting():
            if (kept := self._clean_up(lambda _: keep_finished)) and self._is_open:
                shards = counted(len(kept), "finished shard")
                _log.warning("Kept %s in %s. Run the same command to go on, or delete that folder.", shards, self.work)

    def is_visible(self) -> bool:
        try:
            return self._marker.snapshot().is_file()
        except ConversionError:
            return False

    def write(self, name: str, data: bytes) -> None:
        with self.reporting():
            put_file(self.folder / name, data)

    def mark_finished(self, name: str, checksum: int) -> None:
        with self.reporting():
            put_file(self._home / f"finished/{name}.crc32", f"{checksum:08x}".encode())

    def finished_earlier(self, name: str, size: int) -> int | None:
        """The shard is read again, since a crash can lose data that was written but not yet synced."""
        if name not in self.reusable:
            return None
        home = self._home.snapshot()
        file, done_marker = home / f"output/{name}", home / f"finished/{name}.crc32"
        with suppress(ValueError):
            checksum = int(done_marker.read(), 16)
            if not file_fault(file, file_entry(size, checksum), checksum=True):
                return checksum
        with self.reporting():
            self._remove(done_marker)
            self._remove(file)
        return None

    def write_record(self, record: Record) -> None:
        """Add the record to the files, which must all still be there."""
        faults = file_faults(self.folder.snapshot(), record, checksums=False)
        if faults or not self.is_visible():
            raise OutputError(
                f"The unpublished {self.label} was changed from outside: {some(faults) or 'another run took it over'}. "
                "Check that no other run writes there, and convert again."
            )
        self.write(RECORD, record.to_bytes())

    def publish(self, record: Record, replacement: Replacement) -> None:
        """Put the staged files in place of the destination's model, one by one. `close` removes the journal."""
        now, manifest = self.destination.snapshot(), record.to_bytes()
        leaving = {name: _size_and_time(now / name) for name in replacement.leaving}
        arriving = record.files | {RECORD: file_entry(len(manifest), crc32(manifest))}
        with self.reporting():
            self._move([(self.destination / old, self.destination / new) for old, new in replacement.renamed.items()])
            self._write_journal({"key": self._home.name, "leaving": leaving, "arriving": arriving})
            self._swap_files(self.folder, replacement.leaving, list(arriving))

    def _write_journal(self, journal: dict[str, object]) -> None:
        put_file(self._journal, json.dumps(journal).encode())

    def _swap_files(self, source: Place, leaving: list[str], arriving: list[str]) -> None:
        """All old files leave before a new one arrives, so the destination never holds a mix of the two."""
        self._remove_model(leaving)
        for batch in in_arrival_order(arriving):
            self._move([(source / name, self.destination / name) for name in batch])
        self._remove_emptied_folders(leaving)

    def _remove_model(self, names: list[str]) -> None:
        for batch in reversed(in_arrival_order(names)):
            for name in batch:
                self._remove(self.destination / name)

    def _remove_emptied_folders(self, names: Iterable[str]) -> None:
        for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
            self._remove_folder(self.destination / str(folder))

    def _replay_journal(self) -> None:
        """Finish replacing a model, since the old one is gone in part. Undo a first publication.

        The user may have put files there since, so a name does not show that a file may be removed.
        """
        try:
            journal = json.loads(self._journal.snapshot().read())
        except ValueError:
            return  # it was cut short, so nothing has moved
        source, leaving, arriving = self.work / journal["key"] / "output", journal["leaving"], journal["arriving"]
        waiting = files_under(source) & arriving.keys()
        if RECORD not in waiting:
            return
        for name in waiting:
            self._discard_unfinished(source / name, self.destination / name)
        now, present = self.destination.snapshot(), files_under(self.destination)
        moved = arriving.keys() - waiting
        old = {name for name in (present & leaving.keys()) - moved if _size_and_time(now / name) == leaving[name]}
        candidates = (arriving.keys() if self.moves_by_copying else moved) - old
        arrived = {name for name in candidates if not file_fault(now / name, arriving[name], checksum=True)}
        foreign = (present & {*leaving, *arriving}) - old - arrived
        if leaving and moved <= arrived and not foreign:
            self._swap_files(source, sorted(old | (arrived & waiting)), sorted(waiting))
        else:
            self._remove_model(sorted(arrived))
            self._remove_emptied_folders(arriving)

    def _clean_up(self, keep: Callable[[str], bool]) -> set[str]:
        """Delete all but the finished shards under the keys that `keep` accepts, and return those shards."""
        found = files_under(self.work)
        if self.JOURNAL in found:
            self._replay_journal()
            self._remove(self._journal)
            found = files_under(self.work)
        kept = {}
        for done_marker in found:
            key, is_done_marker, name = done_marker.removesuffix(".crc32").partition("/finished/")
            if is_done_marker and keep(key) and (shard := f"{key}/output/{name}") in found:
                kept[shard] = done_marker
        for name in found - {"lock", *filter(owner.OWNERS_FILE.fullmatch, found), *kept, *kept.values()}:
            with suppress(OSError):  # NFS keeps a deleted file for as long as it is open
                self._remove(self.work / name)
        self._prune(self.work)
        return set(kept)

    def as_output(self, text: str) -> str:
        """`text` with the stage's folder called by the name that the user knows."""
        for spelling in sorted((self.folder.path, str(self.folder)), key=len, reverse=True):
            text = text.replace(spelling, f"the unpublished {self.label}")
        return text
