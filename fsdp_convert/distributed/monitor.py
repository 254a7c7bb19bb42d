"""Background threads that notice when another rank fails, even while this rank is blocked in a collective."""

import itertools
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdp_convert.distributed.group import Broken, Group
from fsdp_convert.distributed.interrupt import interruption
from fsdp_convert.messages import some, spans

WARN_SECONDS = 30.0
GIVE_UP_SECONDS = 210.0  # torchrun waits 30 s more before it kills a frozen rank, so the job ends within five minutes
_LONGEST_TICK = 2.0
GRACE_SECONDS = 10.0  # for all ranks to leave a task that has failed on one, before the whole job ends
_POLLS_PER_HEARTBEAT = 5
_STORE_SECONDS = 3.0  # a store that takes longer to accept a failure is unreachable
_ADVICE = "It may have run out of memory or time: see its node's log, then run again."
_LOG = logging.getLogger(__name__)


class Heartbeats:
    """When each of some ranks was last heard from.

    The clock runs only while this process does, so a rank that was itself suspended does not blame the others.
    """

    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = list(ranks)
        self._clock, self._ticked = 0.0, time.monotonic()
        self._heard = dict.fromkeys(self.ranks, 0.0)
        self._last: dict[int, tuple[int, str]] = {}

    def hear(self, rank: int, count: int, host: str) -> None:
        """Take a rank's latest heartbeat, which is a sign of life only if its count has changed."""
        if self._last.get(rank) != (count, host):
            self._last[rank], self._heard[rank] = (count, host), self._clock

    def tick(self) -> None:
        now = time.monotonic()
        self._clock += min(now - self._ticked, _LONGEST_TICK)
        self._ticked = now

    def silent_for(self, seconds: float) -> list[int]:
        return [rank for rank in self.ranks if self._clock - self._heard[rank] > seconds]

    def describe(self, ranks: list[int], seconds: float) -> str:
        """Who is silent, the likely cause, and what to do."""
        who, has = (f"Rank {ranks[0]}", "has") if len(ranks) == 1 else (f"Ranks {spans(ranks)}", "have")
        if hosts := sorted({self._last[rank][1] for rank in ranks if rank in self._last}):
            return (
                f"{who} on {some(hosts)} {has} been silent for {seconds:.0f} s. "
                "Check whether the node is frozen, or cut off from the network."
            )
        return (
            f"{who} {has} not joined after {seconds:.0f} s. Under torchrun every rank must run the conversion: "
            "to convert on one rank alone, unset RANK."
        )


class Failure(NamedTuple):
    """Why the whole job must end."""

    reason: str
    first_is_lost: bool = False  # so the first rank cannot tell the user
    signal: int | None = None  # if a rank was asked to stop

    def exception(self) -> BaseException:
        return interruption(self.signal, self.reason) if self.signal else Broken(self.reason)


class Monitor:
    """The ranks share news through torch's rendezvous store. One thread makes all the requests, since they can hang.

    The first rank listens to all the others' heartbeats, and they listen to its own. A thread of its own sends them,
    so a rank that is busy reading is not silent.
    """

    def __init__(self, group: Group, store: Any, on_failure: Callable[[Failure], None]) -> None:
        self._group, self._store, self._on_failure = group, store, on_failure
        self.poll_seconds = 0.1 + group.size / 1000  # one server answers all ranks
        # So that each node's log tells once of a lost first rank.
        self.is_reporting_rank = group.rank <= 1 or group.local_rank == 0
        self.failure: Failure | None = None
        self.failed = threading.Event()
        self._proposed: Failure | None = None
        self._heartbeats = Heartbeats([0] if group.rank else range(1, group.size))
        self._task = 0  # how many tasks have finished
        self._task_errors: dict[int, str] = {}  # this rank's own, by task
        self._task_failed_at: dict[int, float] = {}
        self._progress = 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self._in_background(self._poll_store)
        self._in_background(self._detect_silence)

    def wait_for_all(self) -> None:
        """Return once every rank has called this. A blocking wait on the store would hold up the heartbeats."""
        self._exchange_heartbeats(0)
        arrived = self._store.add("arrived", 1)
        while arrived < self._group.size:
            time.sleep(self.poll_seconds / 4)
            self.check()
            arrived = self._store.add("arrived", 0)
        self._exchange_heartbeats(0)  # from now on, a silent rank is one that has joined

    def connect_ring(self, process_group: Any) -> None:
        """Start to wait for a message from the previous rank. If it dies, its sockets close and end the wait."""
        self._ring = process_group
        if self._group.size > 1:
            self._in_background(self._detect_death)

    def release_ring(self) -> None:
        """Tell the next rank that this one is about to leave in good order."""
        if self._group.size > 1:
            dist.send(torch.zeros(1), (self._group.rank + 1) % self._group.size, group=self._ring)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_STORE_SECONDS)

    def check(self) -> None:
        """Raise if the job has failed."""
        if self.failure:
            raise self.failure.exception()

    def abort_task(self, reason: str) -> None:
        """End the current task on all ranks."""
        self._group.stopping.set()
        self._task_errors.setdefault(self._task, reason)

    def finish_task(self) -> None:
        with self._lock:
            self._task += 1
            if not self.failure:
                self._group.stopping.clear()

    def fail(self, failure: Failure) -> Failure:
        """End the job on all ranks. Return the failure that reached the store first, which caused any others."""
        self._proposed = self._proposed or failure
        if not self._closed.is_set():
            self.failed.wait(self.poll_seconds + _STORE_SECONDS)
        return self._accept(failure._replace(first_is_lost=not failure.signal))

    def _accept(self, failure: Failure) -> Failure:
        with self._lock:
            if self.failure:
                return self.failure
            self.failure = failure
            self._group.stopping.set()
            self.failed.set()
        self._on_failure(failure)
        return failure

    def _in_background(self, function: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=function, daemon=True))
        self._threads[-1].start()

    def _keep_going(self) -> bool:
        return not self._closed.wait(self.poll_seconds) and not self.failure

    def _detect_death(self) -> None:
        previous = (self._group.rank - 1) % self._group.size
        try:
            dist.recv(torch.zeros(1), previous, group=self._ring)
        except RuntimeError:
            self.fail(Failure(f"Rank {previous} died. {_ADVICE}", first_is_lost=previous == 0))

    def _detect_silence(self) -> None:
        warn, give_up, beats = WARN_SECONDS, GIVE_UP_SECONDS, self._heartbeats
        named: list[int] = []
        while self._keep_going():
            beats.tick()
            silent = beats.silent_for(warn)
            if beats.silent_for(give_up):
                self.fail(Failure(beats.describe(silent, give_up), first_is_lost=0 in silent))
            elif self.is_reporting_rank and silent and not named:
                named = silent
                _LOG.warning(
                    "%s The job ends in %.0f s unless that changes.", beats.describe(silent, warn), give_up - warn
                )
            elif named and not silent:
                _LOG.warning("The silent ranks (%s) answer again, and the job goes on.", spans(named))
                named = []

    def _poll_store(self) -> None:
        try:
            for count in itertools.count():
                if count % _POLLS_PER_HEARTBEAT == 0:
                    self._exchange_heartbeats(count)
                self._exchange_progress()
                self._exchange_task_error()
                if failure := self._first_value("failure", self._proposed):
                    self._accept(Failure(*failure))
                if not self._keep_going():
                    return
        except RuntimeError:
            if not self._closed.wait(1):  # meanwhile, the ring may name a rank
                lost = self._proposed or Failure(f"Contact with the first node was lost. {_ADVICE}")
                self._accept(lost._replace(first_is_lost=True))

    def _first_value(self, key: str, own: Any = None) -> Any:
        """The value that the store holds, which is `own` if it had none."""
        if own is not None:
            return json.loads(self._store.compare_set(key, "", json.dumps(own)))
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _exchange_heartbeats(self, count: int) -> None:
        self._store.set(f"heartbeat/{self._group.rank}", json.dumps([count, socket.gethostname()]))
        for rank in self._heartbeats.ranks:
            if heartbeat := self._first_value(f"heartbeat/{rank}"):
                self._heartbeats.hear(rank, *heartbeat)

    def _exchange_progress(self) -> None:
        """Move the other ranks' progress to the first rank's own count."""
        if self._group.rank == 0:
            if (total := self._store.add("progress", 0)) > self._progress:
                self._group.add_progress(total - self._progress)
                self._progress = total
        elif count := self._group.take_progress():
            self._store.add("progress", count)

    def _exchange_task_error(self) -> None:
        """`dcp.load` holds back a rank's error until all ranks finish, so news of it travels through the store."""
        task = self._task
        reason = self._first_value(f"task-error/{task}", self._task_errors.get(task))
        with self._lock:
            if reason is not None and task == self._task:
                self._group.stopping.set()
                # A rank that waits for the failed one in a collective never gives up by itself.
                if time.monotonic() - self._task_failed_at.setdefault(task, time.monotonic()) > GRACE_SECONDS:
                    self._proposed = self._proposed or Failure(reason)
