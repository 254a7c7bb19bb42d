"""A stage on a file system: locked, synced, and published by one rename wherever that is possible."""

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fsdp_convert.errors import ConversionError, OutputError
from fsdp_convert.publish.owner import in_use, owners_files
from fsdp_convert.publish.protection import WORK_SUFFIX, Replacement, check_space
from fsdp_convert.publish.record import RECORD, Record
from fsdp_convert.publish.staging import Stage, make_parent
from fsdp_convert.storage.machine import is_mount, is_on_fuse
from fsdp_convert.storage.store import LocalStore, Place

_NAME_BYTES = 200  # of a destination's name, which leaves room for the suffix on any common file system
_PROBE = "probe-"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _sync(path: Path) -> None:
    number = os.open(path, os.O_RDONLY)
    try:
        os.fsync(number)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(number)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    return bool(_renameat2) and _renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0  # type: ignore[misc]


def _acls(folder: Path) -> dict[str, bytes]:
    """Linux keeps POSIX and NFS ACLs as extended attributes."""
    with suppress(OSError):
        names = os.listxattr(folder) if hasattr(os, "listxattr") else []
        return {name: os.getxattr(folder, name) for name in names if name.startswith("system.")}
    return {}


def _access(folder: Path) -> tuple[object, ...]:
    status = folder.stat()
    return status.st_mode, status.st_uid, status.st_gid, _acls(folder)


def _copy_access(original: Path, folder: Path) -> None:
    """Give a folder another's group, mode and ACLs, which its files then inherit. If that fails, it stays private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):
        os.chown(folder, -1, original.stat().st_gid)
        for name in _acls(folder).keys() - _acls(original).keys():
            os.removexattr(folder, name)
        shutil.copystat(original, folder)


def work_folder(destination: Path) -> Path:
    """Beside the destination, or inside one that cannot be renamed or, as the working directory, should not be."""
    if destination.is_dir() and (
        is_mount(destination)
        or destination == Path.cwd()
        or not os.access(destination.parent, os.W_OK)
        or (destination / WORK_SUFFIX).is_dir()
    ):
        return destination / WORK_SUFFIX
    name = os.fsencode(destination.name)
    stem = destination.name if len(name) <= _NAME_BYTES else hashlib.sha256(name).hexdigest()
    return destination.with_name(f".{stem}{WORK_SUFFIX}")


@contextmanager
def writing_to(folder: object, instead: str = "choose another -o") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Free some space" if error.errno in _FULL else "Check its permissions and how it is mounted"
        raise OutputError(f"{folder} cannot be written: {error.strerror or error}. {advice}, or {instead}.") from error


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """A folder and its parents, for as long as the block lasts or they hold anything."""
    absent = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for path in absent:
                path.rmdir()


def is_file_system(work: Path) -> bool:
    """Whether files there can be written out of order and renamed, which some mounts of a bucket do not allow."""
    probe = work / f"{_PROBE}{uuid.uuid4().hex}"
    with _made(work), suppress(FileNotFoundError):  # the run that holds the stage may clear the probe away
        number = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            try:
                for offset in (0, 2, 1):
                    os.pwrite(number, b"\0", offset)
            finally:
                os.close(number)
            probe = probe.rename(probe.with_suffix(".renamed"))
        except OSError as error:
            if error.errno in (*_FULL, errno.ENOENT):
                raise
            return False
        finally:
            probe.unlink(missing_ok=True)
    return True


def remove_probes(work: Path) -> None:
    """Remove what killed runs of `is_file_system` left, and their folder if that was all."""
    with suppress(OSError):
        for probe in work.glob(f"{_PROBE}*"):
            probe.unlink()
        work.rmdir()


class FolderStage(Stage):
    def __init__(self, label: str, destination: Path, work: Path, key: str) -> None:
        store = LocalStore()
        super().__init__(label, Place(store, str(destination)), Place(store, str(work)), key)
        self._destination, self._work = destination, work
        self._made = [folder for folder in work.parents if not folder.exists()]

    def reporting(self) -> AbstractContextManager[None]:
        return writing_to(self.label)

    def require_room(self, sizes: dict[str, int]) -> None:
        check_space(self._destination, sum(size for name, size in sizes.items() if name not in self.reusable))

    @contextmanager
    def owned(self) -> Iterator[None]:
        """A lock that other nodes see also protects an owner whose heartbeat has stopped because it is suspended."""
        lock = None
        try:
            with self.reporting():
                while lock is None:
                    self._work.mkdir(parents=True, exist_ok=True)
                    with suppress(FileNotFoundError):  # another run finished and removed the folder just now
                        lock = self._take_lock()
            with super().owned():
                yield
        finally:
            with suppress(OSError, ConversionError):
                if lock is not None:
                    self._release_lock(lock)
                for folder in (self._work, *self._made):
                    folder.rmdir()

    def _take_lock(self) -> BinaryIO | None:
        """The locked file, or None if another run has just deleted it."""
        with ExitStack() as stack:
            lock = stack.enter_context((self._work / "lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise in_use(self.label) from None
            except OSError:
                pass  # this file system has no locks
            if not os.path.samestat(os.fstat(lock.fileno()), (self._work / "lock").stat()):
                return None
            stack.pop_all()
        return lock

    def _release_lock(self, lock: BinaryIO) -> None:
        with lock:
            if owners_files(self.work):
                return  # it is also the lock of a run on another node
            try:
                (self._work / "lock").unlink(missing_ok=True)
            except OSError:  # SMB does not delete an open file
                lock.close()
                (self._work / "lock").unlink()

    def open(self) -> None:
        super().open()
        if self._destination.is_dir():
            with self.reporting():
                _copy_access(self._destination, Path(self.folder.path))

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        with self.reporting():
            yield Path(self.folder.path)

    def deliver(self, file: Path, name: str, check: Callable[[], None]) -> None:
        """The workspace is the stage itself."""

    def write_record(self, record: Record) -> None:
        super().write_record(record)
        with self.reporting():
            # A listing would not do, since a mount may show temporary files of its own.
            files = [Path(name) for name in (*record.files, RECORD)]
            for path in [*files, *{parent for file in files for parent in file.parents}]:
                _sync(self.folder.path / path)

    def publish(self, record: Record, replacement: Replacement) -> None:
        """The user's own files never move, so a destination that holds some is not swapped whole."""
        with self.reporting():
            if replacement.kept or replacement.renamed or not self._rename(Path(self.folder.path)):
                super().publish(record, replacement)
            made, self._made = self._made, []
            for parent in {self._destination, self._destination.parent, *(folder.parent for folder in made)}:
                with suppress(PermissionError):
                    _sync(parent)

    def _rename(self, folder: Path) -> bool:
        """Publish the whole folder in one step, and say whether that worked.

        A mounted bucket renames a folder by moving its objects in any order, which a lost node would leave half done.
        """
        if self._work.parent == self._destination or is_on_fuse(self._work):
            return False
        if self._destination.is_dir() and _access(self._destination) != _access(folder):
            return False
        # Done markers must go first: a swap puts the old output's files where they would pass for finished shards.
        shutil.rmtree(folder.with_name("finished"), ignore_errors=True)
        try:
            folder.rename(self._destination)
        except OSError:
            return _exchange(folder, self._destination)
        return True

    def _write_journal(self, journal: dict[str, object]) -> None:
        super()._write_journal(journal)
        _sync(Path(self._journal.path))
        _sync(self._work)

    def _move(self, moves: list[tuple[Place, Place]]) -> None:
        for source, target in moves:
            make_parent(target)
            Path(source.path).rename(target.path)
        for parent in {target.parent.path for _, target in moves}:
            _sync(Path(parent))
