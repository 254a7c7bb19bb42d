"""Output files, written in any order through the page cache, or written and read straight on a local disk."""

import ctypes
import errno
import mmap
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from fsdp_convert.storage.store import LocalStore
from fsdp_convert.tensors.dtypes import raw_bytes

DIRECT_FROM_BYTES = 64 << 20
_BLOCK = max(4096, mmap.PAGESIZE)
_LOCAL_DISKS = ("ext4", "xfs")  # over a network, every direct write would wait for a round trip
_WRITEBACK_BYTES = 32 << 20
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


def aligned_buffer(size: int, offset: int) -> torch.Tensor:
    """Bytes that lie within the blocks of memory as they will within the file's, as a direct write needs."""
    spare = torch.empty(size + _BLOCK, dtype=torch.uint8, device="cpu")
    return spare.narrow(0, (offset - spare.data_ptr()) % _BLOCK, size)


def _zero_block() -> memoryview:
    """Mapped, not taken from the heap, where a long-lived block would keep a band's worth of memory from reuse."""
    return memoryview(mmap.mmap(-1, _BLOCK, mmap.MAP_PRIVATE))


class CachedFile:
    def __init__(self, path: Path, flags: int = os.O_CREAT | os.O_EXCL) -> None:
        self.number = os.open(path, os.O_WRONLY | flags, 0o666)
        self._unflushed = 0

    def _put(self, offset: int, data: memoryview) -> None:
        while len(data):
            count = os.pwrite(self.number, data, offset)
            data, offset = data[count:], offset + count

    def write(self, offset: int, data: memoryview) -> None:
        """`data` comes from `aligned_buffer`, and each byte of the file is written once."""
        self._put(offset, data)
        self._unflushed += len(data)
        if self._unflushed >= _WRITEBACK_BYTES and _sync_file_range:
            self._unflushed = 0
            _sync_file_range(self.number, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # start writeback, without waiting

    def close(self) -> None:
        os.close(self.number)


class DirectFile(CachedFile):
    """Spares the copy into the page cache, and leaves the checkpoint in it. Only whole blocks can be written."""

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, os.O_DIRECT)
        self._size, self._lock = size, threading.Lock()
        self._edges: dict[int, tuple[memoryview, int]] = {}  # the blocks that are filled in part, and how far
        try:
            os.posix_fallocate(self.number, 0, size)  # writes that extend a file cannot run side by side
            self._put(0, _zero_block())  # fails if the disk's blocks are larger
        except OSError:
            self.close()
            raise

    def write(self, offset: int, data: memoryview) -> None:
        head = min(len(data), -offset % _BLOCK)
        tail = len(data) - (len(data) - head) % _BLOCK
        self._put(offset + head, data[head:tail])
        for start, end in ((0, head), (tail, len(data))):
            if start < end:
                self._add_to_edge(offset + start, data[start:end])

    def _add_to_edge(self, offset: int, data: memoryview) -> None:
        start, within = offset - offset % _BLOCK, offset % _BLOCK
        with self._lock:
            block, filled = self._edges.pop(start) if start in self._edges else (_zero_block(), 0)
            block[within : within + len(data)] = data
            if filled + len(data) < min(_BLOCK, self._size - start):
                self._edges[start] = (block, filled + len(data))
                return
        self._put(start, block)
        if start + _BLOCK > self._size:
            os.ftruncate(self.number, self._size)


class DirectStore(LocalStore):
    """For reading an output back once: large reads come from the disk itself, and leave the page cache alone."""

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if len(buffers) == 1 and len(buffers[0]) >= 64 * _BLOCK:
            with suppress(OSError):  # the ordinary read says what is wrong, if anything is
                if self._read_directly(path, offset, buffers[0]):
                    return
        super().read_into(path, offset, buffers)

    def _read_directly(self, path: str, offset: int, buffer: memoryview) -> bool:
        start = offset % _BLOCK
        end = start + len(buffer)
        blocks = aligned_buffer(end + -end % _BLOCK, 0)
        number = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            count = os.preadv(number, [raw_bytes(blocks)], offset - start)
        finally:
            os.close(number)
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(blocks[start:end])
        return count >= end


def is_on_local_disk(folder: Path) -> bool:
    with suppress(OSError):
        device = folder.stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in _LOCAL_DISKS
    return False


def create(path: Path, size: int, *, direct: bool) -> CachedFile:
    path.parent.mkdir(exist_ok=True)
    if not direct or size < DIRECT_FROM_BYTES:
        return CachedFile(path)
    path.touch(exist_ok=False)
    try:
        return DirectFile(path, size)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return CachedFile(path, 0)
