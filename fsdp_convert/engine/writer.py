"""Writing a plan's files: the planner that takes each band from the reader and puts it at its final offset."""

import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from zlib_ng.zlib_ng import crc32, crc32_combine

from fsdp_convert.engine.reader import LazyReader, load_through_dcp
from fsdp_convert.engine.values import check_values
from fsdp_convert.errors import OutputError
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.tensors.boxes import Box, dot, row_major
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.group import Group

Progress = Callable[[int, int], None]  # bytes written, of how many
_WRITEBACK_BYTES = 32 << 20
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


@dataclass
class Written:
    checksums: dict[str, int] = field(default_factory=dict)  # of each file
    chunks: Counter[str] = field(default_factory=Counter)  # the source's, by how they were checked


def _joined(parts: Sequence[tuple[int, int, int]]) -> int:
    total = 0
    for _, length, checksum in sorted(parts):
        total = crc32_combine(total, checksum, length)
    return total


class _File:
    """Open from its first band to its last, so that any number of files can be written."""

    def __init__(self, folder: Path, sink: Sink, sync: bool) -> None:
        self.path, self.sink, self.sync = folder / sink.path, sink, sync
        self.remaining, self.unflushed = sum(entry.tensor.nbytes for entry in sink.entries), 0
        self.parts: list[list[tuple[int, int, int]]] = [[] for _ in sink.entries]
        self.number: int | None = None
        self.checksum: int | None = None
        self.lock = threading.Lock()

    def _put(self, offset: int, data: bytes | memoryview) -> int:
        with self.lock:
            if self.number is None:
                self.path.parent.mkdir(exist_ok=True)
                self.number = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        while len(data):
            count = os.pwrite(self.number, data, offset)
            data, offset = data[count:], offset + count
        return self.number

    def write(self, index: int, offset: int, data: memoryview) -> None:
        checksum, number = crc32(data), self._put(offset, data)
        self.unflushed += len(data)
        if self.unflushed >= _WRITEBACK_BYTES and _sync_file_range:
            self.unflushed = 0
            _sync_file_range(number, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # start writeback, without waiting
        with self.lock:
            parts = self.parts[index]
            parts.append((offset, len(data), checksum))
            self.remaining -= len(data)
            is_last = not self.remaining
        if is_last:
            self.finish()

    def finish(self) -> None:
        checksums = [_joined(parts) for parts in self.parts]
        pieces = [(entry.offset, entry.tensor.nbytes, found) for entry, found in zip(self.sink.entries, checksums)]
        for offset, data in self.sink.frame(checksums):
            number = self._put(offset, data)
            pieces.append((offset, len(data), crc32(data)))
        if self.sync:
            os.fsync(number)
        self.checksum, self.parts = _joined(pieces), []
        self.close()

    def close(self) -> None:
        number, self.number = self.number, None
        if number is not None:
            os.close(number)


class _WritingPlanner(DefaultLoadPlanner):
    def __init__(self, files: list[_File], report: Callable[[int], None]) -> None:
        super().__init__()
        self.report = report
        self.places = {
            f"{n}:{index}": (file, index) for n, file in enumerate(files) for index in range(len(file.sink.entries))
        }
        self.entries = {key: file.sink.entries[index] for key, (file, index) in self.places.items()}

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        pass

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, entry in self.entries.items():
            origin, sizes = map(torch.Size, Box.whole(entry.tensor.shape))
            items.append(ReadItem(LoadItemType.TENSOR, MetadataIndex(key), origin, MetadataIndex(key), origin, sizes))
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return torch.empty(read_item.lengths, dtype=self.entries[read_item.dest_index.fqn].tensor.dtype, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        (file, index), entry = self.places[read_item.dest_index.fqn], self.entries[read_item.dest_index.fqn]
        check_values(entry, tensor)
        offset = entry.offset + dot(read_item.dest_offsets, row_major(entry.tensor.shape)) * tensor.itemsize
        file.write(index, offset, raw_bytes(tensor))
        self.report(tensor.nbytes)


def _sees(group: Group, folder: Path) -> bool:
    return folder.is_dir()


def _write_share(group: Group, shares: dict[int, list[Sink]], folder: Path, threads: int | None) -> Written:
    # The first rank's files are synced when they are published, so that their writeback overlaps verification.
    files = [_File(folder, sink, sync=group.rank > 0) for sink in shares.get(group.rank, [])]
    planner = _WritingPlanner(files, group.add_progress)
    reader = LazyReader({key: entry.tensor for key, entry in planner.entries.items()}, group, threads)
    try:
        load_through_dcp({}, reader, planner)
        for file in files:
            if file.checksum is None:  # it has only empty tensors
                file.finish()
    except OSError as error:
        raise cannot_write(folder, error) from error
    finally:
        for file in files:
            file.close()
    return Written({file.sink.path: file.checksum or 0 for file in files}, reader.chunks)


def cannot_write(folder: Path, error: OSError) -> OutputError:
    return OutputError(f"Writing to {folder} failed: {error.strerror}. Free some space, or choose another -o.")


def deal(sinks: Sequence[Sink], ranks: list[int]) -> dict[int, list[Sink]]:
    """One writer a file, which is safe on any network file system, and about as many bytes for each."""
    shares: dict[int, list[Sink]] = {rank: [] for rank in ranks}
    loads = dict.fromkeys(ranks, 0)
    for sink in sorted(sinks, key=lambda sink: -sink.size):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(sink)
        loads[rank] += sink.size
    order = {sink.path: number for number, sink in enumerate(sinks)}
    return {rank: sorted(share, key=lambda sink: order[sink.path]) for rank, share in shares.items()}


def write(plan: Plan, folder: Path, group: Group, threads: int | None, progress: Progress | None = None) -> Written:
    """Ranks that do not see `folder`, whose name is unique, only serve their files to those that do."""
    writers = [rank for rank, sees in enumerate(group.run(_sees, folder)) if sees]
    total, done = sum(tensor.nbytes for tensor in plan.tensors()), threading.Event()

    def show() -> None:
        count = 0
        while progress and not done.wait(0.1):
            progress(count := min(total, count + group.take_progress()), total)

    ticker = threading.Thread(target=show, daemon=True)
    ticker.start()
    try:
        shares = group.run(_write_share, deal(plan.sinks, writers), folder, threads)
    finally:
        done.set()
        ticker.join()
    if progress:
        progress(total, total)
    written = Written()
    for share in shares:
        written.checksums |= share.checksums
        written.chunks += share.chunks
    for path, data in plan.side_files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(data)
        written.checksums[path] = crc32(data)
    return written
