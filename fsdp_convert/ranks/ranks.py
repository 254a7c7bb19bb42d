"""The group under torchrun: the first rank does the job, and hands tasks to all over gloo."""

import os
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fsdp_convert.errors import ConversionError
from fsdp_convert.messages import cause
from fsdp_convert.ranks.group import COLLECTIVE_TIMEOUT, Broken, FirstRankLost, Group, RankFailed, Result, Stopped
from fsdp_convert.ranks.interrupt import INTERRUPT
from fsdp_convert.ranks.peers import PeerStore
from fsdp_convert.ranks.threads import call_in_thread
from fsdp_convert.ranks.watch import Watch


def _keep_will(group: "Ranks", will: Callable[[], object]) -> None:
    group.will = will


def _with_own_part(group: Group, task: Callable[..., Result], parts: Sequence[Any], *arguments: Any) -> Result:
    return task(group, parts[group.rank], *arguments)


class Ranks(Group):
    """Every rank makes one, and calls `lead`."""

    will: Callable[[], object] | None = None
    _has_given_up = False

    def __init__(self, checkpoint: str | None) -> None:
        super().__init__()
        try:
            call_in_thread(partial(self._join, checkpoint))
        except (RuntimeError, ValueError) as error:
            raise ConversionError(
                f"The ranks cannot reach each other ({cause(error)}). Start them all with torchrun. On nodes with "
                "several networks, name the shared one in GLOO_SOCKET_IFNAME."
            ) from error

    def _join(self, checkpoint: str | None) -> None:
        if not dist.is_initialized():
            # NCCL connects at its first collective, so a job that only copies never touches a GPU.
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._groups = [dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) for _ in range(3)]
        # Apart, so that a rank that has left a task is never paired with one that is still in it.
        self._orders, self.control, traffic = self._groups
        self._board = dist.PrefixStore(self._share(uuid.uuid4().hex), dist.distributed_c10d._get_default_store())
        self._peers = self.store = PeerStore(checkpoint, self.gather, traffic)
        # The first rank may be busy alone, and the others must outlive torchrun's SIGTERM to tidy up after it.
        on_break = INTERRUPT.disarm if self.rank else INTERRUPT.fire
        self._watch = Watch(self._board, self._orders, self.stopping, self._post_progress, on_break)
        self._watch.start()

    def lead(self, work: Callable[[Group], Result]) -> Result:
        """Run `work` on the first rank while the others serve it. All return its result, or raise its error."""
        try:
            outcome: Result | ConversionError = self._follow() if self.rank else self._do(work)
        except (Broken, KeyboardInterrupt) as error:
            self._give_up(error)
            if not self._watch.is_heir:
                raise (Stopped if self.rank else ConversionError)(self._watch.reason) from None
            if self.will:
                self.will()
            raise FirstRankLost(self._watch.reason) from None
        if isinstance(outcome, ConversionError):
            raise outcome
        return outcome

    def _do(self, work: Callable[[Group], Result]) -> Result:
        try:
            outcome = work(self)
        except Exception as error:
            self._close(self._as_known(error))
            raise
        self._close(outcome)
        return outcome

    def run(self, task: Callable[..., Result], *arguments: Any) -> list[Result]:
        message = pickle.dumps((task, arguments))

        def hand_out() -> list[Any]:
            self._share(message)
            return self._take_part(partial(task, self, *arguments))

        outcomes = self._together(hand_out)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise next((failure for failure in failures if not isinstance(failure, Stopped)), failures[0])
        return outcomes

    def _follow(self) -> Any:
        """Serve the first rank's tasks until it closes the group, and return what it closed with."""

        def perform(message: bytes) -> Any:
            task, arguments = pickle.loads(message)
            return task(self, *arguments)

        def serve() -> Any:
            while isinstance(message := self._share(None), bytes):
                self._take_part(partial(perform, message))
            self._leave()
            return message[0]

        return self._together(serve)

    def _close(self, outcome: Any) -> None:
        def dismiss() -> None:
            self._share((outcome,))
            self._leave()

        INTERRUPT.disarm()
        with suppress(Broken):  # the outcome stands, whatever becomes of the others now
            self._together(dismiss)

    def _require_whole(self) -> None:
        if self._watch.broken.is_set():
            raise Broken

    def scatter(self, task: Callable[..., Result], parts: Sequence[Any], *arguments: Any) -> list[Result]:
        return self.run(_with_own_part, task, parts, *arguments)

    def _together(self, function: Callable[[], Result]) -> Result:
        self._require_whole()
        try:
            return call_in_thread(function, self._require_whole)
        except (Broken, KeyboardInterrupt, RuntimeError) as error:  # the last is how gloo says that a peer is gone
            self._give_up(error)
            raise Broken from error

    def _give_up(self, error: BaseException) -> None:
        """Find the cause, and return when all ranks know it and have stopped writing."""
        INTERRUPT.disarm()
        if self._has_given_up:
            return
        self._has_given_up = True
        settle = 0.3 + 2 * self._watch.poll_seconds
        self._watch.broken.wait(settle)  # torchrun answers a death with SIGTERM, which can outrun the news
        is_interrupt = isinstance(error, KeyboardInterrupt)
        self._watch.declare(
            f"Rank {self.rank} was interrupted. No unfinished output is left."
            if is_interrupt
            else f"Rank {self.rank} lost contact with the others ({cause(error)}). Check the network, then run again."
        )
        time.sleep(settle)

    def _take_part(self, task: Callable[[], Any]) -> list[Any]:
        try:
            outcome = task()
        except Exception as error:
            outcome = self._as_known(error)
            self.abort(outcome)
        outcomes = self._gather(outcome, self._orders)
        self._watch.next_turn()
        return outcomes

    def _as_known(self, error: BaseException) -> ConversionError:
        """Unlike other errors, these are sure to survive pickling."""
        if isinstance(error, ConversionError):
            return error
        known = RankFailed(f"Rank {self.rank} failed with {cause(error)}. Run again with --verbose, and report it.")
        known.__cause__ = error
        return known

    def _share(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._orders)
        return box[0]

    def gather(self, value: Result) -> list[Result]:
        return self._gather(value, self.control)

    def _gather(self, value: Any, group: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=group)
        return values

    def _leave(self) -> None:
        self._watch.close()
        self._peers.close()
        self.gather(None)  # a rank that left sooner would look dead
        for group in self._groups:
            dist.destroy_process_group(group)

    def leave_will(self, action: Callable[..., object], *arguments: Any) -> None:
        self.run(_keep_will, partial(action, *arguments))

    def abort(self, error: BaseException) -> None:
        if not isinstance(error, Stopped | Broken):
            self._watch.abort(str(self._as_known(error)))

    def _post_progress(self) -> None:
        if count := super().take_progress():
            self._board.add("written", count)

    def take_progress(self) -> int:
        with suppress(RuntimeError):
            count: int = self._board.add("written", 0)
            self._board.add("written", -count)
            return count
        return 0
