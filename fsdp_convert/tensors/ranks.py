"""The group under torchrun: tasks over gloo, and a watch for ranks that fail or die."""

import os
import pickle
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fsdp_convert.errors import ConversionError
from fsdp_convert.tensors.group import Group, Result, Stopped
from fsdp_convert.tensors.peers import PeerStore
from fsdp_convert.wording import cause

PATIENCE = timedelta(days=7)  # ranks wait for the slowest disk; a death is noticed by other means
_POLL_SECONDS = 0.2


class Ranks(Group):
    """Every rank makes one. The first then calls `run` and `close`; the others call `follow`."""

    def __init__(self, checkpoint: str | None) -> None:
        super().__init__()
        if not dist.is_initialized():
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=PATIENCE)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.control, self._lifeline, traffic = (dist.new_group(backend="gloo", timeout=PATIENCE) for _ in range(3))
        self._board = dist.PrefixStore(self._share(uuid.uuid4().hex), dist.distributed_c10d._get_default_store())
        self._peers = self.store = PeerStore(checkpoint, self.control, traffic)
        self._turn, self._dead = 0, ""
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._watch, self._hold_lifeline)]
        for thread in self._threads:
            thread.start()

    def _share(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def run(self, task: Callable[..., Result], *arguments: Any) -> list[Result]:
        try:
            self._share(pickle.dumps((task, arguments)))
            outcomes = self._take_part(lambda: task(self, *arguments))
        except RuntimeError as error:  # gloo's way to say that a peer is gone
            self.stopping.wait(2)
            self._dead = self._dead or f"Contact with another rank was lost ({cause(error)})."
            outcomes = []
        if self._dead:
            raise ConversionError(f"{self._dead} It may have run out of memory: see its node's log, then run again.")
        failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if failures:
            raise next((failure for failure in failures if not isinstance(failure, Stopped)), failures[0])
        return outcomes

    def _take_part(self, task: Callable[[], Any]) -> list[Any]:
        try:
            outcome = task()
        except Exception as error:
            self.abort(error)
            own = isinstance(error, ConversionError)
            outcome = error if own else ConversionError(f"Rank {self.rank} failed with {cause(error)}")
        except BaseException:
            self._dead = "Interrupted."
            self._post("dead", f"Rank {self.rank} was interrupted.")
            raise
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, group=self.control)
        self._turn += 1
        self.stopping = threading.Event()
        return outcomes

    def follow(self) -> Any:
        """Serve the first rank's tasks until it closes the group, and return what it closed with."""
        try:
            while isinstance(message := self._share(None), bytes):

                def task(message: bytes = message) -> Any:
                    function, arguments = pickle.loads(message)
                    return function(self, *arguments)

                self._take_part(task)
        except RuntimeError as error:
            raise Stopped("Contact with the first rank was lost.") from error
        self._leave()
        return message[0]

    def close(self, outcome: Any) -> None:
        if not self._dead:
            with suppress(RuntimeError):
                self._share((outcome,))
                self._leave()

    def _leave(self) -> None:
        self._closed.set()
        if self.size > 1:
            dist.send(torch.zeros(1), (self.rank + 1) % self.size, group=self._lifeline)
        self._peers.close()
        for thread in self._threads:
            thread.join()
        dist.barrier(group=self.control)

    def abort(self, error: BaseException) -> None:
        self.stopping.set()
        self._post(f"abort/{self._turn}", cause(error))

    def _post(self, key: str, text: str) -> None:
        with suppress(RuntimeError):
            self._board.set(key, text)

    def _hold_lifeline(self) -> None:
        """Wait on the previous rank in a ring. Its sockets close when it dies, which ends the wait at once."""
        previous = (self.rank - 1) % self.size
        try:
            if self.size > 1:
                dist.recv(torch.zeros(1), previous, group=self._lifeline)
        except RuntimeError:
            self._dead = self._dead or f"Rank {previous} died."
            self.stopping.set()
            self._post("dead", self._dead)

    def _watch(self) -> None:
        """`dcp.load` holds a rank's error until all ranks finish, so news of one travels through the store."""
        while not self._closed.wait(_POLL_SECONDS):
            stopping, turn = self.stopping, self._turn
            try:
                if count := super().take_progress():
                    self._board.add("written", count)
                if self._board.check(["dead"]):
                    self._dead = self._dead or self._board.get("dead").decode()
                if self._dead or self._board.check([f"abort/{turn}"]):
                    stopping.set()
            except RuntimeError:
                self._dead = self._dead or "The rendezvous store is gone."
                stopping.set()

    def take_progress(self) -> int:
        with suppress(RuntimeError):
            count = self._board.add("written", 0)
            self._board.add("written", -count)
            return count
        return 0
