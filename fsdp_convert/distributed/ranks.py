"""The group under torchrun: the first rank does the job, and hands tasks to all over gloo."""

import os
import pickle
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdp_convert.distributed import monitor
from fsdp_convert.distributed.exchange import receive_bytes, send_bytes
from fsdp_convert.distributed.group import COLLECTIVE_TIMEOUT, Broken, FirstRankLost, Group, RankFailed, Result, Stopped
from fsdp_convert.distributed.interrupt import INTERRUPT, Terminated
from fsdp_convert.distributed.monitor import Failure, Monitor
from fsdp_convert.distributed.peer_store import PeerStore
from fsdp_convert.distributed.peers import Peers
from fsdp_convert.distributed.threads import call_in_thread
from fsdp_convert.errors import ConversionError
from fsdp_convert.messages import cause

_PART_TAG = 1  # the monitor's ring shares the process group, with the default tag


class _Task(NamedTuple):
    """The first rank's order to run a function. It stays pickled, so that a failure to load it is the task's own."""

    call: bytes
    has_parts: bool


class _Finished(NamedTuple):
    """The first rank's last message."""

    outcome: Any


class Ranks(Group):
    """A group of several processes. Every rank makes one, and calls `run_on_rank_zero`."""

    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._finished: _Finished | None = None
        self._has_given_up = False
        try:
            store, self.rank, self.size = call_in_thread(_rendezvous)
            # torchrun's store outlives a command, and a wrapper script may run several.
            self._store = dist.PrefixStore(f"fsdp-convert/{store.add(f'fsdp-convert/jobs/{self.rank}', 1)}", store)
        except (RuntimeError, ValueError) as error:
            raise ConversionError(_unreachable(error)) from error
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._monitor = Monitor(self, self._store, self._on_failure)

    def run_on_rank_zero(self, work: Callable[[Group], Result]) -> Result:
        """Run `work` on the first rank while the others serve it. All return its result, or raise its error."""
        try:
            self._communicate(self._connect)
            if self.rank == 0:
                return self._work(work)
            self._communicate(self._serve)
        except (Broken, KeyboardInterrupt) as error:
            failure = self._give_up(error)
            if self.rank == 0:
                raise ConversionError(failure.reason) from None
            if self._finished is None:
                must_report = failure.first_is_lost and self._monitor.is_reporting_rank
                raise (FirstRankLost if must_report else Stopped)(failure.reason) from None
        assert self._finished is not None
        outcome: Result | ConversionError = self._finished.outcome
        if isinstance(outcome, ConversionError):
            raise outcome
        return outcome

    def run(self, task: Callable[..., Result], *arguments: Any) -> list[Result]:
        return self._hand_out(task, [], arguments)

    def scatter(self, task: Callable[..., Result], parts: Sequence[Any], *arguments: Any) -> list[Result]:
        assert len(parts) == self.size
        return self._hand_out(task, parts, arguments)

    def gather(self, value: Result) -> list[Result]:
        return self._gather(value, self.control)

    def abort(self, error: BaseException) -> None:
        if not isinstance(error, Stopped | Broken):
            self._monitor.abort_task(str(self._as_known(error)))

    def check(self) -> None:
        self._monitor.check()
        super().check()

    def _connect(self) -> None:
        try:
            if dist.is_initialized():
                self._make_process_groups()  # the caller's ranks may get here far apart, which is no silence
                self._monitor.start()
            else:
                self._monitor.start()
                self._monitor.wait_for_all()
                # NCCL connects at its first collective, so a job that only copies never touches a GPU.
                has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
                backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
                dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size)
                self._make_process_groups()
        except (RuntimeError, ValueError) as error:
            raise Broken(_unreachable(error)) from error
        self._monitor.connect_ring(self._orders)
        self._peers = Peers(self._checkpoint, self.gather, self._reads, self._monitor)
        self.store = PeerStore(self._peers)

    def _make_process_groups(self) -> None:
        """Use three, so that a failed rank's next collective cannot match another rank's pending one."""
        self._orders, self.control, self._reads = (
            dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) for _ in range(3)
        )

    def _disconnect(self) -> None:
        self._monitor.release_ring()
        self._peers.close()
        self.gather(None)  # a rank that left sooner would look dead
        self._monitor.close()
        for process_group in (self._orders, self.control, self._reads):
            dist.destroy_process_group(process_group)

    def _work(self, work: Callable[[Group], Result]) -> Result:
        try:
            outcome = work(self)
        except Exception as error:
            self._finish(self._as_known(error))
            raise
        self._finish(outcome)
        return outcome

    def _finish(self, outcome: Any) -> None:
        def dismiss() -> None:
            self._broadcast(_Finished(outcome))
            self._disconnect()

        INTERRUPT.disarm()
        with suppress(Broken, KeyboardInterrupt):  # the outcome stands, whatever becomes of the others now
            self._communicate(dismiss)

    def _hand_out(self, task: Callable[..., Result], parts: Sequence[Any], arguments: tuple[Any, ...]) -> list[Result]:
        """On the first rank: run a task on all ranks, and raise the error that stopped the others, if there is one."""
        message = _Task(pickle.dumps((task, arguments)), bool(parts))
        pickled_parts = [pickle.dumps(part) for part in parts[1:]]

        def send_and_run() -> list[Any]:
            self._broadcast(message)
            for rank, part in enumerate(pickled_parts, 1):
                send_bytes(part, rank, self._orders, _PART_TAG)
            pickled_parts.clear()
            return self._run_task(partial(task, self, *parts[:1], *arguments))

        outcomes = self._communicate(send_and_run)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise next((failure for failure in failures if not isinstance(failure, Stopped)), failures[0])
        return outcomes

    def _serve(self) -> None:
        """On the other ranks: run the first rank's tasks until it has finished."""

        def perform(call: bytes, parts: list[bytearray]) -> Any:
            task, arguments = pickle.loads(call)
            return task(self, *map(pickle.loads, parts), *arguments)

        while isinstance(message := self._broadcast(None), _Task):
            parts = [receive_bytes(0, self._orders, _PART_TAG)] if message.has_parts else []
            self._run_task(partial(perform, message.call, parts))
        self._finished = message
        self._disconnect()

    def _run_task(self, task: Callable[[], Any]) -> list[Any]:
        """Every rank's result or error."""
        try:
            outcome = task()
        except Exception as error:
            outcome = self._as_known(error)
            self.abort(outcome)
        outcomes = self._gather(outcome, self._orders)
        self._monitor.finish_task()
        return outcomes

    def _communicate(self, function: Callable[[], Result]) -> Result:
        """Call a function that waits for other ranks, and abandon it if the job fails meanwhile."""
        try:
            self._monitor.check()
            return call_in_thread(function, self._monitor.check)
        except (Broken, KeyboardInterrupt, RuntimeError) as error:  # the last is how gloo says that a peer is gone
            raise self._give_up(error).exception() from error

    def _on_failure(self, failure: Failure) -> None:
        if self.rank == 0:
            INTERRUPT.fire(failure.exception())  # it may be busy alone
        else:
            INTERRUPT.disarm()  # torchrun's SIGTERM follows, and must not replace the cause

    def _give_up(self, error: BaseException) -> Failure:
        """Find the cause, and return it when all ranks know it and have stopped writing."""
        INTERRUPT.disarm()
        if self._has_given_up and self._monitor.failure:
            return self._monitor.failure
        self._has_given_up = True
        news_seconds = 0.3 + 3 * self._monitor.poll_seconds
        self._monitor.failed.wait(news_seconds)  # torchrun answers a death with SIGTERM, which can outrun the news
        if isinstance(error, KeyboardInterrupt):
            number = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
            own = Failure(f"Rank {self.rank} was interrupted. No unfinished output was published.", signal=number)
        else:
            lost = f"Rank {self.rank} lost contact with the others ({cause(error)}). Check the network, then run again."
            own = Failure(str(error) if isinstance(error, Broken) else lost)
        failure = self._monitor.fail(own)
        time.sleep(news_seconds)
        return failure

    def _as_known(self, error: BaseException) -> ConversionError:
        """The error as a `ConversionError`, which unlike others is sure to survive pickling."""
        if isinstance(error, ConversionError):
            return error
        known = RankFailed(f"Rank {self.rank} failed with {cause(error)}. Run again with --verbose, and report it.")
        known.__cause__ = error
        return known

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._orders)
        return box[0]

    def _gather(self, value: Any, process_group: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=process_group)
        return values


def _rendezvous() -> tuple[Any, int, int]:
    """The store through which the ranks meet, this rank, and the world size."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=monitor.GIVE_UP_SECONDS)))
    store.set_timeout(dist.default_pg_timeout)  # the caller's own collectives may use the store later
    return store, rank, size


def _unreachable(error: Exception) -> str:
    return (
        f"The ranks cannot reach each other ({cause(error)}). Start them all with torchrun. On nodes with several "
        "networks, name the shared one in GLOO_SOCKET_IFNAME."
    )
