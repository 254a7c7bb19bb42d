"""Bringing shards into the page cache while the imports and the planning would leave the disk idle."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fsdp_convert.errors import CheckpointError
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves

_THREADS = 4  # each waits for the interpreter after a read, and the others keep the disk busy meanwhile
_SMALL_BYTES = 1 << 20  # a smaller tensor would take more time from the imports than it saves

Range = tuple[Path, int, int]  # a file, an offset and a length


class ReadAhead:
    """It is only advice to the kernel: nothing waits for it, and the real read reports any error."""

    def __init__(self) -> None:
        self._ranges: Iterator[Range] = iter(())
        self._lock = threading.Lock()

    def start(self, tensors: Iterable[Lazy]) -> None:
        """Read the tensors' local files in this order, up to half of the free memory."""
        self._ranges = _ranges(tensors, psutil.virtual_memory().available // 2)
        for _ in range(_THREADS):
            threading.Thread(target=self._work, daemon=True).start()

    def stop(self) -> None:
        """The writer needs the disk. Under a job's memory limit, reading on could also evict what it will need."""
        self._ranges = iter(())

    def _next(self) -> Range | None:
        with self._lock:
            return next(self._ranges, None)

    def _work(self) -> None:
        with suppress(OSError, CheckpointError), Path(os.devnull).open("wb") as nowhere:
            for path, offset, length in iter(self._next, None):
                with path.open("rb", buffering=0) as file:
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, length)  # which copies nothing


def _ranges(tensors: Iterable[Lazy], room: int) -> Iterator[Range]:
    for tensor in leaves(tensor for tensor in tensors if tensor.nbytes >= _SMALL_BYTES):
        for chunk in range(len(tensor.indices)):
            if path := tensor.file(chunk).local:
                offset, length = tensor.byte_range(chunk)
                if (room := room - length) < 0:
                    return
                yield path, offset, length
