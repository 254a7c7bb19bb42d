"""Writing a plan's files: the planner that takes each block from the reader and puts it at its final offset."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from zlib_ng.zlib_ng import crc32

from fsdp_convert.distributed.group import Group, Stopped
from fsdp_convert.engine.files import ComparedFile, Differs, FileWriter
from fsdp_convert.engine.following import COMPLETE, Listener, following
from fsdp_convert.engine.read_ahead import ReadAhead
from fsdp_convert.engine.reader import LazyReader, alone_quietly, check_values, load_through_dcp
from fsdp_convert.plan.plan import Plan, TensorFile
from fsdp_convert.reports import Progress
from fsdp_convert.storage.store import Place, Store
from fsdp_convert.tensors.boxes import Box, dot, row_major
from fsdp_convert.tensors.dtypes import empty, raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves


class Target(Protocol):
    """Where the files go. Each rank gets a copy."""

    label: str  # the output, as the user named it
    folder: Place
    local_files: int | None  # how many files may be in the workspace at once, if they only pass through it

    def is_visible(self) -> bool: ...

    def workspace(self) -> AbstractContextManager[Path]:
        """The local folder in which this rank fills its files."""

    def deliver(self, file: Path, name: str, check: Callable[[], None]) -> None:
        """Take a complete file from the workspace. `check` raises if that is no longer wanted."""

    def write(self, name: str, data: bytes) -> None: ...

    def mark_finished(self, name: str, checksum: int) -> None:
        """Let the next run use this file, should this run be cut short."""

    def finished_earlier(self, name: str, size: int) -> int | None:
        """The checksum of the file, if an earlier run finished it."""


@dataclass
class Written:
    checksums: dict[str, int] = field(default_factory=dict)  # of each file
    chunks: Counter[str] = field(default_factory=Counter)  # the source's, by how they were checked
    reused: list[str] = field(default_factory=list)  # the files that an interrupted run had finished


class _Planner(DefaultLoadPlanner):
    """Asks the reader for every tensor of some files."""

    def __init__(self, files: list[FileWriter]) -> None:
        super().__init__()
        self.files = files
        self.places = {
            f"{n}:{index}": (file, index)
            for n, file in enumerate(files)
            for index in range(len(file.tensor_file.entries))
        }
        self.entries = {key: file.tensor_file.entries[index] for key, (file, index) in self.places.items()}
        self.tensors = {key: entry.tensor for key, entry in self.entries.items()}

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        pass

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, entry in self.entries.items():
            origin, sizes = map(torch.Size, Box.whole(entry.tensor.shape))
            items.append(ReadItem(LoadItemType.TENSOR, MetadataIndex(key), origin, MetadataIndex(key), origin, sizes))
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return empty(read_item.lengths, self.entries[read_item.dest_index.fqn].tensor.dtype)

    def offset(self, read_item: ReadItem) -> int:
        entry = self.entries[read_item.dest_index.fqn]
        return entry.offset + dot(read_item.dest_offsets, row_major(entry.tensor.shape)) * entry.tensor.dtype.itemsize

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        if tensor.nbytes:
            file, index = self.places[read_item.dest_index.fqn]
            file.write(index, self.offset(read_item), raw_bytes(tensor))


class _WritingPlanner(_Planner):
    """Fills one rank's files, and hands each to the target in the background when it is complete."""

    def __init__(
        self,
        group: Group,
        target: Target,
        folder: Path,
        tensor_files: list[TensorFile],
        threads: int | None,
        listener: Listener,
    ) -> None:
        self.group, self.target, self.listener = group, target, listener
        # The first rank's files are synced when they are published, so that their writeback overlaps verification.
        sync = group.rank > 0 and target.local_files is None
        super().__init__(
            [
                FileWriter(folder / tensor_file.path, tensor_file, self._wait_for_room, sync=sync)
                for tensor_file in tensor_files
            ]
        )
        self.reader = LazyReader(self.tensors, group, threads, on_release=self._source_passed)
        self._read_ahead = ReadAhead()
        self._room = threading.Semaphore(target.local_files or len(tensor_files))
        self._deliveries = ThreadPoolExecutor(1)
        self._failure: BaseException | None = None
        # A file is finished once it is delivered and each stored tensor that it draws on has passed its checksums.
        self._awaited = Counter(self.files)
        self._drawn_on: defaultdict[Lazy, list[FileWriter]] = defaultdict(list)
        for file in self.files:
            for leaf in leaves(entry.tensor for entry in file.tensor_file.entries):
                self._drawn_on[leaf].append(file)
                self._awaited[file] += 1
        self._lock = threading.Lock()

    def run(self) -> None:
        try:
            self._read_ahead.start(self.tensors.values(), self.group.local_size)
            load_through_dcp({}, self.reader, self)
            for file in self.files:
                if file.checksum is None:  # it has only empty tensors
                    self._finish(file)
            self._deliveries.shutdown()
            self._check()
        finally:
            self._read_ahead.stop()
            self._failure = self._failure or Stopped("Writing was stopped.")
            self._deliveries.shutdown()
            for file in self.files:
                file.close()

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        (file, index), entry = self.places[read_item.dest_index.fqn], self.entries[read_item.dest_index.fqn]
        check_values(entry, tensor)
        offset = self.offset(read_item)
        if tensor.nbytes:
            is_last = file.write(index, offset, raw_bytes(tensor))
            self.listener(file.tensor_file.path, offset, offset + tensor.nbytes)
            if is_last:
                self._finish(file)
        self.group.add_progress(tensor.nbytes)

    def _check(self) -> None:
        if failure := self._failure or self.reader.failure:
            raise failure
        self.group.check()

    def _wait_for_room(self) -> None:
        self._check()
        while not self._room.acquire(timeout=0.1):
            self._check()

    def _finish(self, file: FileWriter) -> None:
        file.finish()
        self.listener(file.tensor_file.path, 0, COMPLETE)
        self._deliveries.submit(self._deliver, file)

    def _deliver(self, file: FileWriter) -> None:
        try:
            self.target.deliver(file.path, file.tensor_file.path, self._check)
            self._room.release()
            self._count_down(file)
        except BaseException as error:
            self._failure = self._failure or error

    def _source_passed(self, tensor: Lazy) -> None:
        self._read_ahead.passed(tensor)
        for file in self._drawn_on.pop(tensor, ()):
            self._count_down(file)

    def _count_down(self, file: FileWriter) -> None:
        with self._lock:
            self._awaited[file] -= 1
            is_finished = not self._awaited[file]
        if is_finished and file.checksum is not None:
            self.target.mark_finished(file.tensor_file.path, file.checksum)


def _sees(group: Group, target: Target) -> bool:
    return target.is_visible()


def _unheard(name: str, start: int, end: int) -> None:
    pass


def _write_share(
    group: Group, tensor_files: list[TensorFile], target: Target, threads: int | None, listener: Listener
) -> Written:
    written = Written()
    with target.workspace() as folder:
        with group.in_step():
            for tensor_file in tensor_files:
                group.check()
                if (checksum := target.finished_earlier(tensor_file.path, tensor_file.size)) is not None:
                    written.checksums[tensor_file.path] = checksum
                    written.reused.append(tensor_file.path)
                    group.add_progress(tensor_file.size)
                    listener(tensor_file.path, 0, COMPLETE)
        remaining = [tensor_file for tensor_file in tensor_files if tensor_file.path not in written.checksums]
        planner = _WritingPlanner(group, target, folder, remaining, threads, listener)
        planner.run()
    written.checksums |= {file.tensor_file.path: file.checksum or 0 for file in planner.files}
    written.chunks = _all_chunks(tensor_files) if written.reused else planner.reader.chunks
    return written


def _all_chunks(tensor_files: list[TensorFile]) -> Counter[str]:
    """The chunks that this run and the interrupted one checked between them."""
    counts: Counter[str] = Counter()
    for leaf in leaves(
        entry.tensor for tensor_file in tensor_files for entry in tensor_file.entries if entry.tensor.numel
    ):
        counts["unchecked" if leaf.checksum(0) is None else "checksummed"] += len(leaf.boxes())
    return counts


def deal(tensor_files: Sequence[TensorFile], ranks: list[int]) -> dict[int, list[TensorFile]]:
    """Give each file one writer, which is safe on any network file system, and each writer about as many bytes."""
    shares: dict[int, list[TensorFile]] = {rank: [] for rank in ranks}
    loads = dict.fromkeys(ranks, 0)
    for tensor_file in sorted(tensor_files, key=lambda tensor_file: -tensor_file.size):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(tensor_file)
        loads[rank] += tensor_file.size
    order = {tensor_file.path: number for number, tensor_file in enumerate(tensor_files)}
    return {rank: sorted(share, key=lambda tensor_file: order[tensor_file.path]) for rank, share in shares.items()}


@contextmanager
def _showing(progress: Progress, total: int, group: Group) -> Iterator[None]:
    done = threading.Event()

    def show() -> None:
        count = 0
        while not done.wait(0.1):
            progress.progress(count := min(total, count + group.take_progress()), total)

    ticker = threading.Thread(target=show, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
    progress.progress(total, total)


def _write_tensor_files(
    plan: Plan,
    target: Target,
    threads: int | None,
    progress: Progress,
    written: Written,
    group: Group,
    listener: Listener,
) -> None:
    """Ranks that do not see the target only serve their shards to those that do."""
    writers = [rank for rank, sees in enumerate(group.run(_sees, target)) if sees or rank == 0]
    shares = deal(plan.tensor_files, writers)
    with _showing(progress, sum(tensor.nbytes for tensor in plan.tensors()), group):
        parts = [shares.get(rank, []) for rank in range(group.size)]
        for share in group.scatter(_write_share, parts, target, threads, listener):
            written.checksums |= share.checksums
            written.chunks += share.chunks
            written.reused += share.reused


@contextmanager
def write(
    plan: Plan, target: Target, group: Group, threads: int | None, progress: Progress, *, read_once: bool
) -> Iterator[tuple[Place, Written]]:
    """Write every file of the plan, and give the folder to read them from. `Written` is whole when the block ends.

    A block that reads the weights only once runs beside the writer, where one process writes to a file system.
    """
    written = Written({path: crc32(data) for path, data in plan.side_files.items()})
    write_tensor_files = partial(_write_tensor_files, plan, target, threads, progress, written)
    for path, data in plan.side_files.items():
        target.write(path, data)
    with alone_quietly():
        if read_once and target.local_files is None and group.control is None:
            progress.stage(f"writing and verifying {target.label}")
            reading = following(target.folder, plan.tensor_files, write_tensor_files)
        else:
            progress.stage(f"writing {target.label}")
            write_tensor_files(group, _unheard)
            reading = reading_back(target.folder, group, progress)
        with reading as folder:
            yield folder, written


@contextmanager
def reading_back(folder: Place, group: Group, progress: Progress) -> Iterator[Place]:
    """A finished folder as it is now. No rank keeps a file of it open, since SMB would then refuse to rename it."""
    progress.stage("verifying")
    store = (group.store if folder.local else folder.store).snapshot()
    yield Place(store, folder.path)
    group.run(_close_files, store)


def _close_files(group: Group, store: Store) -> None:
    store.close_files()


def differing_file(plan: Plan, folder: Place, threads: int | None) -> str | None:
    """A weights file in `folder` whose bytes are not the plan's, if any. Reading stops at the first difference."""
    planner = _Planner([ComparedFile(folder / tensor_file.path, tensor_file) for tensor_file in plan.tensor_files])
    try:
        with alone_quietly():
            load_through_dcp({}, LazyReader(planner.tensors, Group(), threads), planner)
        for file in planner.files:
            file.finish()
    except Differs as difference:
        return str(difference)
    return None
