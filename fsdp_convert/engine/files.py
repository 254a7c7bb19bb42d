"""An output file, filled in any order from many threads and checksummed as it is filled."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from zlib_ng.zlib_ng import crc32, crc32_combine

from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.storage.store import Place

_WRITEBACK_BYTES = 32 << 20
_SYNC_FILE_RANGE_WRITE = 2  # start writeback, without waiting for it
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)

Part = tuple[int, int, int]  # offset, length and checksum


def _joined(parts: Sequence[Part]) -> int:
    total = 0
    for _, length, checksum in sorted(parts):
        total = crc32_combine(total, checksum, length)
    return total


class FileWriter:
    """It is open only from its first block to its last, so that any number of files can be written."""

    def __init__(self, path: Path, tensor_file: TensorFile, before_opening: Callable[[], None], *, sync: bool) -> None:
        self.path, self.tensor_file = path, tensor_file
        self.checksum: int | None = None  # of the whole file, once it is complete
        self._before_opening, self._sync = before_opening, sync
        self._remaining = sum(entry.tensor.nbytes for entry in tensor_file.entries)
        self._parts: list[list[Part]] = [[] for _ in tensor_file.entries]
        self._number: int | None = None
        self._unflushed = 0
        self._lock = threading.Lock()

    def write(self, index: int, offset: int, data: memoryview) -> bool:
        """Write one block of the entry at `index`, and say whether it was the last block of the file."""
        checksum = crc32(data)
        self._put(offset, data)
        with self._lock:
            self._parts[index].append((offset, len(data), checksum))
            self._remaining -= len(data)
            return not self._remaining

    def finish(self) -> None:
        """Write the headers, which in some formats hold the entries' checksums, and close the file."""
        checksums = [_joined(parts) for parts in self._parts]
        pieces = [
            (entry.offset, entry.tensor.nbytes, found) for entry, found in zip(self.tensor_file.entries, checksums)
        ]
        for offset, data in self.tensor_file.headers(checksums):
            self._put(offset, memoryview(data))
            pieces.append((offset, len(data), crc32(data)))
        if self._sync:
            os.fsync(self._opened())
        self.close()
        self.checksum, self._parts = _joined(pieces), []

    def close(self) -> None:
        number, self._number = self._number, None
        if number is not None:
            os.close(number)

    def _opened(self) -> int:
        with self._lock:
            if self._number is None:
                self._before_opening()
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._number = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            return self._number

    def _put(self, offset: int, data: memoryview) -> None:
        number = self._opened()
        self._unflushed += len(data)
        while len(data):
            count = os.pwrite(number, data, offset)
            data, offset = data[count:], offset + count
        if self._unflushed >= _WRITEBACK_BYTES and _sync_file_range:  # so that the last fsync is short
            self._unflushed = 0
            _sync_file_range(number, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


class Differs(Exception):
    """Its argument is the file's path in the output."""


class ComparedFile(FileWriter):
    """An existing file of the right size. What would be written is compared with it instead."""

    def __init__(self, existing: Place, tensor_file: TensorFile) -> None:
        super().__init__(Path(tensor_file.path), tensor_file, lambda: None, sync=False)
        self._existing = existing

    def _put(self, offset: int, data: memoryview) -> None:
        if self._existing.read(offset, len(data)) != data.tobytes():
            raise Differs(self.tensor_file.path)
