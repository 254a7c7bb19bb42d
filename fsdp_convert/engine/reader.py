"""The one `StorageReader`: it serves lazy tensors to `dcp.load`, a block at a time."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from fsdp_convert.distributed.group import Group, Stopped
from fsdp_convert.engine.workers import Job, run_jobs
from fsdp_convert.errors import VerificationError
from fsdp_convert.plan.plan import Entry
from fsdp_convert.tensors.boxes import Box, blocks
from fsdp_convert.tensors.computed import LowRank
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name
from fsdp_convert.tensors.lazy import Cast, Lazy
from fsdp_convert.tensors.stored import leaves

_SMALL_CHUNK = 1 << 13  # elements


class LazyReader(StorageReader):
    """`on_release` is told of each tensor that is no longer needed, once its checksums have passed."""

    def __init__(
        self,
        tensors: dict[str, Lazy],
        group: Group,
        threads: int | None,
        on_release: Callable[[Lazy], None] = lambda tensor: None,
    ) -> None:
        self.tensors, self.group, self.threads, self.on_release = tensors, group, threads, on_release
        self.chunks: Counter[str] = Counter()
        self.failure: BaseException | None = None
        self._users: Counter[Lazy] = Counter()
        self._lock = threading.Lock()

    def read_metadata(self) -> metadata.Metadata:  # type: ignore[override, unused-ignore]
        """Any box of a lazy tensor can be read, so each shows as a single chunk."""
        return metadata.Metadata(
            {
                key: metadata.TensorStorageMetadata(
                    metadata.TensorProperties(tensor.dtype),
                    torch.Size(tensor.shape),
                    [metadata.ChunkStorageMetadata(*map(torch.Size, Box.whole(tensor.shape)))],
                )
                for key, tensor in self.tensors.items()
            }
        )

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._users.update(node for item in plan.items for node in self.tensors[item.storage_index.fqn].nodes())
        try:
            run_jobs(self._jobs(plan.items, planner), self.group, self.threads)
            for store in {leaf.store for leaf in leaves(self.tensors.values())}:
                store.check_unchanged()
        except BaseException as error:
            self.failure = error
            self.group.abort(error)
            raise
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _jobs(self, items: list[ReadItem], planner: LoadPlanner) -> Iterator[Job]:
        for item in items:
            tensor = self.tensors[item.storage_index.fqn]
            is_whole = tuple(item.lengths) == tensor.shape
            boxes = list(tensor.blocks() if is_whole else blocks(tuple(item.lengths), tensor.block_numel))
            remaining = [len(boxes)]
            is_small = tensor.numel < _SMALL_CHUNK * max(1, len(tensor.cuts))
            for box in boxes:
                read = partial(self._noting_failure, self._read_block, item, box, planner, remaining)
                yield Job(8 * box.numel, read, is_small)

    def _noting_failure(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Set `failure` at once, since the planner may be waiting in another thread for this block."""
        try:
            return step(*arguments)
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def _read_block(self, item: ReadItem, box: Box, planner: LoadPlanner, remaining: list[int]) -> Callable[[], None]:
        tensor = self.tensors[item.storage_index.fqn]
        source, target = (
            tuple(map(sum, zip(origin, box.starts))) for origin in (item.storage_offsets, item.dest_offsets)
        )
        block = ReadItem(
            item.type,
            item.dest_index,
            torch.Size(target),
            item.storage_index,
            torch.Size(source),
            torch.Size(box.sizes),
        )
        buffer = planner.resolve_tensor(block).detach()
        tensor.fill(Box(source, box.sizes), buffer)
        return partial(self._noting_failure, self._commit, block, buffer, planner, remaining)

    def _commit(self, block: ReadItem, buffer: torch.Tensor, planner: LoadPlanner, remaining: list[int]) -> None:
        planner.commit_tensor(block, buffer)
        with self._lock:
            remaining[0] -= 1
            finished = [] if remaining[0] else self.tensors[block.storage_index.fqn].nodes()
            self._users.subtract(finished)
            unneeded = [node for node in finished if not self._users[node]]
        for node in unneeded:
            counts = node.release()
            with self._lock:
                self.chunks += counts
            self.on_release(node)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


@contextmanager
def alone_quietly() -> Iterator[None]:
    """`dcp.load` warns when it has no process group. Warning filters are global, so the main thread sets this."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.distributed\.checkpoint")
        yield


def load_through_dcp(state: dict[str, Any], reader: LazyReader, planner: LoadPlanner) -> None:
    """Raise this rank's own error, not the `CheckpointException` that `dcp.load` wraps all ranks' errors in."""
    control = reader.group.control
    try:
        load(state, storage_reader=reader, planner=planner, process_group=control, no_dist=control is None)
    except CheckpointException as error:
        own = error.failures.get(reader.group.rank)
        raise reader.failure or (own[0] if own else Stopped("Another rank failed.")) from None


def _overflowing(rounded: Lazy) -> float:
    """The largest finite value that a tensor's own dtype makes infinite, or zero."""
    source = rounded.sources[0] if isinstance(rounded, Cast) else rounded
    largest = 0.0
    for box in source.blocks():
        exact = source.read(box, torch.float64)
        largest = max(
            largest, float((exact.abs() * (exact.isfinite() & exact.to(rounded.dtype).isinf())).nan_to_num().max())
        )
    return largest


def check_values(entry: Entry, block: torch.Tensor) -> None:
    if block.dtype not in FLOATS or all(math.isfinite(end) for end in torch.aminmax(block)):
        return
    entry.tensor.release_all()  # a failed checksum is the better explanation
    casts = [node for node in entry.tensor.nodes() if isinstance(node, Cast | LowRank)]
    if not block.isnan().any() and (largest := max(map(_overflowing, casts), default=0.0)):
        raise VerificationError(
            f"{entry.name} holds values up to {largest:.3g}, which overflow {dtype_name(block.dtype)}. "
            f"Use --dtype {'bfloat16 or --dtype float32' if block.dtype == torch.float16 else 'keep'}."
        )
    if entry.is_parameter or block.isnan().any():
        raise VerificationError(
            f"{entry.name} holds {'NaN' if block.isnan().any() else 'infinite values'} in the checkpoint itself: "
            "training had diverged before it was saved. Convert an earlier step."
        )
