"""Keeping the page cache ahead of the writer, so that the disk is idle neither during imports nor during casts."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.machine import available_memory, is_on_fuse
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored, leaves

_THREADS = 4  # each waits for the interpreter after a read, and the others keep the disk busy meanwhile
_SMALL_BYTES = 256 << 10  # a smaller chunk would take more of the interpreter's time than it saves
_LEAD_BYTES = 3 << 30  # about what a disk reads during the imports

Range = tuple[Path, int, int]  # a file, an offset and a length


class ReadAhead:
    """It is only advice to the kernel: nothing waits for it, and the real read reports any error."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._ranges: Iterator[tuple[Lazy, Range]] = iter(())
        self._read: dict[Lazy, list[Range]] = {}  # for each tensor that is still needed
        self._room = 0
        self._evicts = False

    def start(self, tensors: Iterable[Lazy], sharers: int = 1) -> None:
        """Read the tensors' local files in this order. `sharers` processes do so on this node."""
        large = leaves(tensor for tensor in tensors if tensor.nbytes >= _SMALL_BYTES)
        stored = [tensor for tensor in large if tensor.nbytes >= _SMALL_BYTES * len(tensor.indices)]
        if not stored:
            return
        free = available_memory() // sharers
        with self._turn:
            self._ranges, self._read = _ranges(stored), {tensor: [] for tensor in stored}
            self._room = min(_LEAD_BYTES // sharers, free // 2)
            self._evicts = 1.5 * sum(tensor.nbytes for tensor in stored) > free  # with an output of half its size
        for _ in range(_THREADS):
            threading.Thread(target=self._work, daemon=True).start()

    def passed(self, tensor: Lazy) -> None:
        """Make room for the next tensors. If the job cannot fit in memory, evicting now spares the kernel a search."""
        with self._turn:
            ranges = self._read.pop(tensor, [])
            self._room += sum(length for _, _, length in ranges)
            self._turn.notify_all()
        for path, offset, length in ranges if self._evicts and hasattr(os, "posix_fadvise") else ():
            with suppress(OSError), path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

    def stop(self) -> None:
        with self._turn:
            self._ranges, self._read = iter(()), {}
            self._turn.notify_all()

    def _next(self) -> Range | None:
        with self._turn:
            self._turn.wait_for(lambda: self._room > 0 or not self._read)
            for tensor, found in self._ranges:
                if tensor in self._read:
                    self._read[tensor].append(found)
                    self._room -= found[2]
                    return found
        return None

    def _work(self) -> None:
        with suppress(OSError, CheckpointError), Path(os.devnull).open("wb") as nowhere:
            for path, offset, length in iter(self._next, None):
                with path.open("rb", buffering=0) as file:
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, length)  # which copies nothing


def _ranges(tensors: list[Stored]) -> Iterator[tuple[Lazy, Range]]:
    @cache
    def cached_path(file: Place) -> Path | None:
        """FUSE drops a file's pages whenever it is opened, so a mounted bucket would be downloaded twice."""
        return None if (path := file.local) is None or is_on_fuse(path.resolve()) else path

    for tensor in tensors:
        for chunk in range(len(tensor.indices)):
            if path := cached_path(tensor.file(chunk)):
                yield tensor, (path, *tensor.byte_range(chunk))
