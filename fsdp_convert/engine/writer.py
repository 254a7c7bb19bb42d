"""Writing a plan's files: the planner that takes each band from the reader and puts it at its final offset."""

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

from fsdp_convert.engine.files import CachedFile, aligned_buffer, create, is_on_local_disk
from fsdp_convert.engine.reader import LazyReader, load_through_dcp
from fsdp_convert.engine.values import check_values
from fsdp_convert.errors import OutputError
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.ranks.group import Group
from fsdp_convert.tensors.boxes import Box, dot, row_major
from fsdp_convert.tensors.dtypes import raw_bytes

Progress = Callable[[int, int], None]  # bytes written, of how many


@dataclass
class Written:
    checksums: dict[str, int] = field(default_factory=dict)  # of each file
    chunks: Counter[str] = field(default_factory=Counter)  # the source's, by how they were checked


def _joined(parts: Sequence[tuple[int, int, int]]) -> int:
    total = 0
    for _, length, checksum in sorted(parts):
        total = crc32_combine(total, checksum, length)
    return total


class _Filling:
    """A sink's file. It is open from its first band to its last, so that any number of files can be written."""

    def __init__(self, folder: Path, sink: Sink, *, direct: bool, sync: bool) -> None:
        self.path, self.sink, self.direct, self.sync = folder / sink.path, sink, direct, sync
        self.remaining = sum(entry.tensor.nbytes for entry in sink.entries)
        self.parts: list[list[tuple[int, int, int]]] = [[] for _ in sink.entries]
        self.file: CachedFile | None = None
        self.checksum: int | None = None
        self.lock = threading.Lock()

    def _opened(self) -> CachedFile:
        with self.lock:
            self.file = self.file or create(self.path, self.sink.size, direct=self.direct)
            return self.file

    def write(self, index: int, offset: int, data: memoryview) -> None:
        checksum = crc32(data)
        self._opened().write(offset, data)
        with self.lock:
            self.parts[index].append((offset, len(data), checksum))
            self.remaining -= len(data)
            is_last = not self.remaining
        if is_last:
            self.finish()

    def finish(self) -> None:
        checksums, file = [_joined(parts) for parts in self.parts], self._opened()
        pieces = [(entry.offset, entry.tensor.nbytes, found) for entry, found in zip(self.sink.entries, checksums)]
        for offset, data in self.sink.frame(checksums):
            buffer = raw_bytes(aligned_buffer(len(data), offset))
            buffer[:] = data
            file.write(offset, buffer)
            pieces.append((offset, len(data), crc32(data)))
        if self.sync:
            os.fsync(file.number)
        self.checksum, self.parts = _joined(pieces), []
        self.close()

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            file.close()


class _WritingPlanner(DefaultLoadPlanner):
    def __init__(self, files: list[_Filling], report: Callable[[int], None]) -> None:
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

    def _offset(self, band: ReadItem) -> int:
        entry = self.entries[band.dest_index.fqn]
        return entry.offset + dot(band.dest_offsets, row_major(entry.tensor.shape)) * entry.tensor.dtype.itemsize

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        dtype = self.entries[read_item.dest_index.fqn].tensor.dtype
        buffer = aligned_buffer(read_item.lengths.numel() * dtype.itemsize, self._offset(read_item))
        return buffer.view(dtype).view(read_item.lengths)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        (file, index), entry = self.places[read_item.dest_index.fqn], self.entries[read_item.dest_index.fqn]
        check_values(entry, tensor)
        file.write(index, self._offset(read_item), raw_bytes(tensor))
        self.report(tensor.nbytes)


def _sees(group: Group, folder: Path) -> bool:
    return folder.is_dir()


def _write_share(group: Group, shares: dict[int, list[Sink]], folder: Path, threads: int | None) -> Written:
    direct = is_on_local_disk(folder)
    # The first rank's files are synced when they are published, so that their writeback overlaps verification.
    files = [_Filling(folder, sink, direct=direct, sync=group.rank > 0) for sink in shares.get(group.rank, [])]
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
