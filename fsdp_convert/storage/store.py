"""Stores serve byte ranges of files, and a place is one path in a store."""

import os
import posixpath
import resource
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from fsdp_convert.errors import CheckpointError

BLOCK_BYTES = 2 << 20  # small enough that checksum, cast and write all find a block in the CPU's cache
Listing = dict[str, int | None]  # a file's size, or None for a folder
_MOVED = "If training still runs, it is rewriting or rotating this checkpoint: copy it away first, or wait."
_FEWEST_OPEN = 4  # files that a store may keep open, however many the other stores do
Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = 16


@dataclass(frozen=True, slots=True)
class FileVersion:
    """Tells one version of a file from the next."""

    size: int
    tag: object  # an ETag, a generation or an exact time
    modified: float | None = field(default=None, compare=False)
    changed: int | None = field(default=None, compare=False)  # ctime, which also moves when a file is deleted


class Store(ABC):
    """Files as they were when they were first listed. Reading one that has changed since is an error."""

    block_bytes = BLOCK_BYTES

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._versions: dict[str, FileVersion] = {}
        self._read_in_parts: set[str] = set()  # only these files can give a mix of two versions

    def listing(self, folder: str) -> Listing:
        """A folder's entries as first seen; none if it is no folder."""
        if folder not in self._listings:
            self._listings[folder] = self.scan(folder)
        return self._listings[folder]

    @abstractmethod
    def scan(self, folder: str) -> Listing: ...

    @abstractmethod
    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers with consecutive bytes, in one request."""

    def label(self, path: str) -> str:
        return path

    def local_path(self, path: str) -> Path | None:
        """Where other libraries can open this path, if anywhere."""
        return None

    def version(self, path: str) -> FileVersion | None:
        self.listing(posixpath.dirname(path))
        return self._versions.get(path)

    def snapshot(self) -> "Store":
        """A store of the same files that has its own listings, stamps and descriptors."""
        return self

    def list_only(self, folder: str, names: Iterable[str]) -> None:  # noqa: B027
        """Leave a folder's other entries out of its listing, if that spares this store from looking at them."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if what was read could be a mix of two versions of a file."""

    def hold(self, paths: Iterable[str]) -> bool:
        """Keep these files readable until `close_files`, even if they are deleted. Say whether all of them are."""
        return False

    def close_files(self) -> None:  # noqa: B027
        """Close the files that are open. A later read opens them again."""

    def _compare(self, path: str, version: FileVersion) -> None:
        if self._versions.setdefault(path, version) != version:
            raise self._changed(path)

    def _changed(self, path: str, how: str = "changed") -> CheckpointError:
        return CheckpointError(f"{self.label(path)} {how} while it was being read. {_MOVED}")


def scatter(data: bytes | memoryview, buffers: Sequence[memoryview], label: str) -> None:
    if len(data) != sum(map(len, buffers)):
        raise CheckpointError(f"{label} is shorter than it was a moment ago. {_MOVED}")
    view, at = memoryview(data), 0
    for buffer in buffers:
        buffer[:] = view[at : at + len(buffer)]
        at += len(buffer)


class _Descriptor:
    """Closes with its last reference, so the cache can drop one that another thread is still reading."""

    __slots__ = ("__weakref__", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        _DESCRIPTORS.add(self)

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


_DESCRIPTORS: WeakSet[_Descriptor] = WeakSet()  # of all stores, since the limit on open files is the process's


def local_version(status: os.stat_result) -> FileVersion:
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_mtime, status.st_ctime_ns)


class LocalStore(Store):
    """The file system, with a bounded number of files open."""

    def __init__(self) -> None:
        super().__init__()
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = 4096 if allowed == resource.RLIM_INFINITY else min(4096, allowed * 5 // 8 - 64)
        self._open: dict[str, _Descriptor] = {}
        self._held: dict[str, _Descriptor] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"_versions": self._versions}

    def snapshot(self) -> Store:
        return type(self)()

    def hold(self, paths: Iterable[str]) -> bool:
        wanted = list(paths)
        for path in wanted:
            self.listing(posixpath.dirname(path))
            with suppress(OSError, CheckpointError):  # the first read says what is wrong
                if path not in self._held and (path in self._open or len(_DESCRIPTORS) < self._capacity):
                    self._held[path] = self._open.pop(path) if path in self._open else self._open_file(path)
        return all(path in self._held for path in wanted)

    def close_files(self) -> None:
        with self._lock:
            self._open.clear()
            self._held.clear()

    def scan(self, folder: str) -> Listing:
        try:
            with os.scandir(folder) as found:
                entries = list(found)
        except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):  # the last for a NUL in a path
            return {}
        except OSError as error:  # as on NFS, when another machine deletes the folder
            raise self._unreadable(folder, error) from error
        return self._describe(entries)

    def list_only(self, folder: str, names: Iterable[str]) -> None:
        self._listings[folder] = self._describe(Path(folder, name) for name in names)

    def _describe(self, entries: Iterable[os.DirEntry[str] | Path]) -> Listing:
        listing: Listing = {}
        for entry in entries:
            try:
                if entry.is_dir():
                    listing[entry.name] = None
                elif entry.is_file():
                    listing[entry.name] = entry.stat().st_size
                    self._versions.setdefault(os.fspath(entry), local_version(entry.stat()))
            except OSError:
                continue  # a broken link, or a file that just vanished: both are absent
        return listing

    def local_path(self, path: str) -> Path | None:
        return Path(path)

    def label(self, path: str) -> str:
        return path.removeprefix(f"{Path.cwd()}/")

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            file = self._open.get(path) or self._held.get(path) or self._keep_open(path)
            length = sum(map(len, buffers))
            if os.preadv(file.number, buffers, offset) < length:
                self._finish_short_read(file, path, offset, buffers)
            if length < self._versions[path].size:
                self._read_in_parts.add(path)
            else:
                self._compare(path, local_version(os.fstat(file.number)))
        except FileNotFoundError as error:
            raise self._changed(path, "vanished") from error
        except OSError as error:
            raise self._unreadable(path, error) from error

    def _unreadable(self, path: str, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"{self.label(path)} cannot be read: {error.strerror}. Check its permissions and its disk."
        )

    def _finish_short_read(self, file: _Descriptor, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            while len(buffer):
                if not (count := os.preadv(file.number, [buffer], offset)):
                    raise CheckpointError(f"{self.label(path)} is shorter than it was a moment ago. {_MOVED}")
                buffer, offset = buffer[count:], offset + count

    def _open_file(self, path: str) -> _Descriptor:
        file = _Descriptor(os.open(path, os.O_RDONLY))
        self._compare(path, local_version(os.fstat(file.number)))
        return file

    def _keep_open(self, path: str) -> _Descriptor:
        file = self._open_file(path)
        with self._lock:
            if len(_DESCRIPTORS) > self._capacity and len(self._open) >= _FEWEST_OPEN:
                self._open.popitem()  # files are read in a cycle, where dropping the newest keeps the most hits
            self._open[path] = file
        return file

    def check_unchanged(self) -> None:
        for path in list(self._read_in_parts):
            with suppress(FileNotFoundError):  # what was read from a deleted file is still right
                self._compare(path, local_version(Path(path).stat()))


@dataclass(frozen=True, slots=True)
class Place:
    store: Store
    path: str

    def __str__(self) -> str:
        return self.store.label(self.path)

    def __truediv__(self, name: str) -> "Place":
        return Place(self.store, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Place":
        return Place(self.store, posixpath.dirname(self.path))

    def is_within(self, folder: "Place") -> bool:
        """Whether it is that folder, or lies in it."""
        return f"{self.path}/".startswith(posixpath.join(folder.path, ""))

    def relative_to(self, folder: "Place") -> str:
        return self.path.removeprefix(folder.path).strip("/")

    def parents_up_to(self, folder: "Place") -> list["Place"]:
        """The folders around it, from the nearest up to that one."""
        parents, place = [], self
        while place != folder and place.is_within(folder):
            parents.append(place := place.parent)
        return parents

    @property
    def local(self) -> Path | None:
        return self.store.local_path(self.path)

    @property
    def entries(self) -> Listing:
        return self.store.listing(self.path)

    def files(self) -> list[str]:
        return sorted(name for name, size in self.entries.items() if size is not None)

    def folders(self) -> list[str]:
        return sorted(name for name, size in self.entries.items() if size is None)

    def is_file(self) -> bool:
        return self.store.listing(posixpath.dirname(self.path)).get(self.name) is not None

    def snapshot(self) -> "Place":
        """The same place, with its files as they are now."""
        return Place(self.store.snapshot(), self.path)

    @property
    def modified(self) -> float | None:
        """When the file was last written, in seconds since the epoch. None for a folder, or if it is not known."""
        return version.modified if (version := self.version) else None

    @property
    def version(self) -> FileVersion | None:
        return self.store.version(self.path)

    @property
    def size(self) -> int:
        return self.store.listing(posixpath.dirname(self.path)).get(self.name) or 0

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        buffer = bytearray(self.size - offset if length is None else length)
        if buffer:
            self.store.read_into(self.path, offset, [memoryview(buffer)])
        return bytes(buffer)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], *, waits: bool = True) -> list[Result]:
    """Each item's result, in order. A failure or an interrupt cancels the calls that have not begun.

    Pass `waits=False` for small reads of local files. Their time goes to Python, where threads only queue.
    """
    if not waits:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))
