"""Reading an output while this process still writes it, so that the checks use the time spent waiting for the disk."""

import os
import posixpath
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from fsdp_convert.distributed.group import Group, Stopped
from fsdp_convert.errors import OutputError
from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.storage.store import FileVersion, Listing, LocalStore, Place, Store, scatter

Listener = Callable[[str, int, int], None]  # is told a file's name, and the start and end of bytes that are now in it
COMPLETE = 1 << 63  # the end that is told for a finished file, whose header is written last

_LARGE_READ = 1 << 18  # a smaller one may be a look ahead, at a bias or a sample
_LEAD = (
    32 << 20
)  # a reader that has caught up lets the writer gain this much, or the two would take turns at each block
_EVICTION_STEP = 32 << 20
_EVICTION_LAG = 64 << 20  # threads read slightly out of order, and pages cannot be evicted before they are on disk


class _Growing:
    """One file, and how far it has been written without a gap."""

    def __init__(self, tensor_file: TensorFile) -> None:
        self.tensor_file, self.filled, self.evicted = tensor_file, len(tensor_file.head), 0
        self._ahead: dict[int, int] = {}

    def add(self, start: int, end: int) -> None:
        if start > self.filled:
            self._ahead[start] = end
            return
        self.filled = max(self.filled, end)
        while self.filled in self._ahead:
            self.filled = self._ahead.pop(self.filled)


class _ReadBehindStore(LocalStore):
    """Lists the planned files at their final sizes. A read waits until its bytes are in the file.

    What has been read is evicted from the page cache, so a large output does not push the rest out of memory.
    """

    def __init__(self, folder: str, tensor_files: Sequence[TensorFile]) -> None:
        super().__init__()
        self._folder = folder
        self._files = {posixpath.join(folder, tensor_file.path): _Growing(tensor_file) for tensor_file in tensor_files}
        self._guard = threading.RLock()  # `with` on the condition could be interrupted while it holds this
        self._change = threading.Condition(self._guard)
        self._has_ended = False
        self._awaited: list[tuple[_Growing, int]] = []

    def add(self, name: str, start: int, end: int) -> None:
        with self._guard:
            self._files[posixpath.join(self._folder, name)].add(start, end)
            if any(file.filled >= until for file, until in self._awaited):
                self._change.notify_all()

    def end(self) -> None:
        """The writer has finished or failed, so nothing more will arrive."""
        with self._guard:
            self._has_ended = True
            self._change.notify_all()

    def snapshot(self) -> Store:
        return self

    def scan(self, folder: str) -> Listing:
        listing = super().scan(folder)
        for path, file in self._files.items():
            if path.startswith(f"{folder}/"):
                name, is_nested, _ = path.removeprefix(f"{folder}/").partition("/")
                listing[name] = None if is_nested else file.tensor_file.size
        return listing

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        file, end = self._files.get(path), offset + sum(map(len, buffers))
        if file is None:
            super().read_into(path, offset, buffers)
        elif end <= len(file.tensor_file.head):  # `finish` compares it with the file's
            scatter(file.tensor_file.head[offset:end], buffers, path)
        else:
            self._wait_for(file, end if offset >= len(file.tensor_file.head) else COMPLETE)
            super().read_into(path, offset, buffers)
            if end - offset >= _LARGE_READ:
                self._evict(path, offset)

    def finish(self) -> None:
        """Follow the writer to its end, and make sure that the files have the headers that the checks were given."""
        for path, file in self._files.items():
            for position in range(file.evicted + _EVICTION_STEP, file.tensor_file.size, _EVICTION_STEP):
                self._wait_for(file, position)
                self._evict(path, position)
            self._wait_for(file, COMPLETE)
            super().read_into(path, 0, [memoryview(head := bytearray(len(file.tensor_file.head)))])
            if head != file.tensor_file.head:
                raise OutputError(f"{path} does not hold what was written to it. Check the disk, and convert again.")

    def _compare(self, path: str, version: FileVersion) -> None:
        self._versions[path] = version

    def _wait_for(self, file: _Growing, position: int) -> None:
        if file.filled >= position:
            return
        until = min(position + _LEAD, COMPLETE)
        with self._guard:
            self._awaited.append((file, until))
            try:
                self._change.wait_for(lambda: file.filled >= until or self._has_ended)
            finally:
                self._awaited.remove((file, until))
        if file.filled < position:
            raise Stopped("Writing was stopped.")

    def _evict(self, path: str, position: int) -> None:
        file = self._files[path]
        if position - _EVICTION_LAG >= file.evicted + _EVICTION_STEP and hasattr(os, "posix_fadvise"):
            file.evicted = position - _EVICTION_LAG
            descriptor = self._open.get(path) or self._keep_open(path)
            with suppress(OSError):  # it is only advice
                os.posix_fadvise(descriptor.number, 0, file.evicted, os.POSIX_FADV_DONTNEED)


@contextmanager
def following(
    folder: Place, tensor_files: Sequence[TensorFile], write: Callable[[Group, Listener], None]
) -> Iterator[Place]:
    """Call `write` in the background, and give the folder that it fills, in which a read waits for its bytes.

    If both fail, the writer's error is raised: a failed checksum explains whatever the reader met.
    """
    store, group = _ReadBehindStore(folder.path, tensor_files), Group()
    with ThreadPoolExecutor(1) as background:
        try:
            writer = background.submit(write, group, store.add)
            writer.add_done_callback(lambda _: store.end())
            try:
                yield Place(store, folder.path)
                store.finish()
            except Exception:
                writer.result()
                raise
            writer.result()
        finally:
            group.stopping.set()
            background.shutdown()
            store.close_files()
