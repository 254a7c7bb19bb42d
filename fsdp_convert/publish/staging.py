"""Atomic, durable output: written beside the destination, synced, then renamed into place."""

import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdp_convert.errors import ConversionError, OutputError
from fsdp_convert.messages import some
from fsdp_convert.publish.record import RECORD, Record, file_faults

WORK_SUFFIX = ".fsdp-convert"
_KEYSTONES = (RECORD, "adapter_config.json", "config.json")  # no loader takes a folder without its config
_NAME_BYTES = 200  # of a destination's name, which leaves room for the suffix on any common file system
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


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until a few renames, or the clean-up, are done."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def _beside(destination: Path) -> Path:
    name = os.fsencode(destination.name)
    stem = destination.name if len(name) <= _NAME_BYTES else hashlib.sha256(name).hexdigest()
    return destination.with_name(f".{stem}{WORK_SUFFIX}")


class Stage:
    """A work folder that one run at a time holds. What a killed run left in it is undone or cleared by the next."""

    def __init__(self, output: Path) -> None:
        self.output, self.destination = output, Path(os.path.realpath(output))
        # A mount point cannot be renamed, and the working directory should not be: those are filled from inside.
        self.in_place = self.destination.is_dir() and (
            is_mount(self.destination)
            or self.destination == Path.cwd()
            or not os.access(self.destination.parent, os.W_OK)
            or (self.destination / WORK_SUFFIX).is_dir()
        )
        self.work = self.destination / WORK_SUFFIX if self.in_place else _beside(self.destination)
        self.folder, self.old = self.work / uuid.uuid4().hex, self.work / "old"
        self.made = [folder for folder in self.work.parents if not folder.exists()]
        self.lock: int | None = None

    def open(self) -> None:
        while self.lock is None:
            self.work.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # another run finished and removed the folder just now
                self._take_lock()
        self._clear()
        self.folder.mkdir()

    def _take_lock(self) -> None:
        number = os.open(self.work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"Another run is writing {self.output}. Wait for it, or choose another -o.") from None
            except OSError:
                pass  # no locks on this file system: a later run clears the earlier one's folder, which then fails
            if os.path.samestat(os.fstat(number), (self.work / "lock").stat()):
                self.lock = number
        finally:
            if self.lock is None:
                os.close(number)

    def _clear(self) -> None:
        if self.in_place and (incoming := self.work / "incoming").is_dir():
            self._move_in(incoming)
        elif not self.in_place and self.old.is_dir() and not self.destination.exists():
            self.old.rename(self.destination)
        if self.old.is_dir():  # half deleted, it must not be taken for an output to restore
            self.old.rename(self.work / uuid.uuid4().hex)
        for path in list(self.work.iterdir()):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # NFS keeps a deleted file for as long as it is open

    def publish(self, record: Record) -> None:
        if faults := file_faults(self.folder, record, checksums=False):
            raise OutputError(
                f"The unpublished {self.output} was changed from outside: {some(faults)}. "
                "Check that no other run writes there, and convert again."
            )
        with writing_to(self.output):
            (self.folder / RECORD).write_bytes(record.to_bytes())
            for path in [*self.folder.rglob("*"), self.folder]:
                _sync(path)
            self._put_in_place()

    def _put_in_place(self) -> None:
        with _uninterrupted():
            if self.in_place:
                self._move_in(self.folder.rename(self.work / "incoming"))
            elif not self.destination.exists():
                self.folder.rename(self.destination)
            elif not _exchange(self.folder, self.destination):
                self.destination.rename(self.old)
                self.folder.rename(self.destination)
            made, self.made = self.made, []
            for folder in {self.destination, self.destination.parent, *(folder.parent for folder in made)}:
                with suppress(PermissionError):
                    _sync(folder)

    def _move_in(self, incoming: Path) -> None:
        """The old config leaves first and the new one arrives last. Run again, this finishes what it began."""
        if not self.old.exists():
            (leaving := self.work / "leaving").mkdir(exist_ok=True)
            for path in sorted(self.destination.iterdir(), key=lambda path: path.name not in _KEYSTONES):
                if path != self.work and path.name != "lost+found":
                    path.rename(leaving / path.name)
            leaving.rename(self.old)
        for path in sorted(incoming.iterdir(), key=lambda path: path.name in _KEYSTONES):
            path.rename(self.destination / path.name)
        incoming.rmdir()

    def as_output(self, text: str) -> str:
        for spelling in (str(self.folder), os.path.relpath(self.folder)):
            text = text.replace(spelling, f"the unpublished {self.output}")
        return text

    def close(self) -> None:
        with _uninterrupted(), suppress(OSError):
            if self.lock is not None:
                try:
                    self._clear()
                    (self.work / "lock").unlink()
                finally:
                    os.close(self.lock)
            for folder in (self.work, *self.made):
                folder.rmdir()


def is_mount(folder: Path) -> bool:
    """A bind mount within one file system shows only in the kernel's table."""
    with suppress(OSError):
        escaped = bytes(folder).replace(b"\\", b"\\134").replace(b" ", b"\\040")
        if any(line.split()[4] == escaped for line in Path("/proc/self/mountinfo").read_bytes().splitlines()):
            return True
    return folder.is_mount()


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{output} cannot be written: {error.strerror or error}. Check its disk's space and "
            "permissions, or choose another -o."
        ) from error


@contextmanager
def staged(output: Path) -> Iterator[Stage]:
    """Nothing appears at `output` unless `publish` is called, and nothing else is left in any case."""
    with writing_to(output):
        stage = Stage(output)
    try:
        with writing_to(output):
            stage.open()
        yield stage
    except ConversionError as error:  # the work folder is about to go, and the user knows it by the output's name
        error.args = (stage.as_output(str(error)),)
        raise
    finally:
        stage.close()


def recover(output: Path) -> None:
    """Finish or undo what a killed run left at `output`, unless another run is at work there."""
    with suppress(OutputError, OSError):
        if Stage(output).work.is_dir():
            with staged(output):
                pass
