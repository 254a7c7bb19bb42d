"""The group: one process or many. The first rank runs the pipeline, and hands tasks to all."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from fsdp_convert.errors import ConversionError
from fsdp_convert.storage.store import LocalStore, Store

Result = TypeVar("Result")
COLLECTIVE_TIMEOUT = timedelta(days=365)  # ranks wait for slow disks and for new steps; heartbeats detect a lost rank


class Stopped(ConversionError):
    """Work was abandoned because of a failure elsewhere, which has its own message."""


class RankFailed(ConversionError):
    """A task met an unforeseen error on some rank. The group can still run another."""


class FirstRankLost(ConversionError):
    """The first rank died or is out of reach, so this rank must tell the user."""


class Broken(BaseException):
    """The group can run nothing more. It is no `Exception`, so that no handler carries on with the next step."""


class Group:
    """A group of one. `Ranks` is the same thing over a process group."""

    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    kept: Any = None  # what the last task left on this rank
    control: Any = None  # the gloo process group for collectives within a task, if there is one

    def __init__(self) -> None:
        self.store: Store = LocalStore()
        self.stopping = threading.Event()
        self._progress: deque[int] = deque(maxlen=1 << 16)

    @property
    def cores(self) -> int:
        """This rank's share of the node's processors."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, cores // self.local_size)

    def run(self, task: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Run `task(group, *arguments)` on every rank, and return each one's result."""
        return [task(self, *arguments)]

    def scatter(self, task: Callable[..., Result], parts: Sequence[Any], *arguments: Any) -> list[Result]:
        """Run `task(group, parts[rank], *arguments)` on every rank, sending each rank only its own part."""
        return [task(self, parts[0], *arguments)]

    def gather(self, value: Result) -> list[Result]:
        """Within a task: every rank's value, on every rank."""
        return [value]

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Within a task: if this block fails on any rank, it raises on all, so that none waits in a collective."""
        try:
            yield
        except Exception:
            self.gather(False)
            raise
        if not all(self.gather(True)):
            raise Stopped("Another rank failed.")

    def abort(self, error: BaseException) -> None:
        """Tell the other ranks to give up the current task."""

    def check(self) -> None:
        """Raise if another rank has failed. Long work calls this now and then."""
        if self.stopping.is_set():
            raise Stopped("Another rank failed.")

    def add_progress(self, count: int) -> None:
        self._progress.append(count)

    def take_progress(self) -> int:
        """The bytes written since the last call: on the first rank, by all ranks."""
        return sum(self._progress.popleft() for _ in range(len(self._progress)))
