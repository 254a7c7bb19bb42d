"""The watch that each rank keeps for the others' errors and deaths, apart from the collectives that it may wait in."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

GRACE_SECONDS = 10.0  # for the ranks to give up a task that has failed, before the whole job ends
_ADVICE = "It may have run out of memory or time: see its node's log, then run again."


class Watch:
    """`board` is the rendezvous store, and `lifeline` a process group on which nothing else sends or receives."""

    def __init__(
        self,
        board: Any,
        lifeline: Any,
        stopping: threading.Event,
        on_poll: Callable[[], None],
        on_break: Callable[[], None],
    ) -> None:
        self._board, self._lifeline, self._stopping = board, lifeline, stopping
        self._on_poll, self._on_break = on_poll, on_break
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self.poll_seconds = 0.1 + self._size / 1000  # one server answers all ranks
        self.broken = threading.Event()
        self.reason = ""
        self.is_heir = False  # the first rank is gone, and this one saw it go
        self._turn, self._lock, self._closed = 0, threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._poll, self._hold_lifeline)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def abort(self, reason: str) -> None:
        """End the current task on all ranks."""
        self._stopping.set()
        self._post(f"abort/{self._turn}", reason)

    def next_turn(self) -> None:
        with self._lock:
            self._turn += 1
            if not self.broken.is_set():
                self._stopping.clear()

    def declare(self, reason: str, *, is_heir: bool = False) -> None:
        """End the job on all ranks. The first reason stands, since later ones are its consequences."""
        with self._lock:
            if self.broken.is_set():
                return
            self.reason, self.is_heir = reason, is_heir
            self.broken.set()
            self._stopping.set()
        self._on_break()
        self._post("broken", reason)

    def close(self) -> None:
        self._closed.set()
        if self._size > 1:
            dist.send(torch.zeros(1), (self._rank + 1) % self._size, group=self._lifeline)
        for thread in self._threads:
            thread.join()

    def _post(self, key: str, text: str) -> None:
        with suppress(RuntimeError):
            self._board.compare_set(key, "", text)

    def _read(self, key: str) -> str:
        return str(self._board.get(key).decode()) if self._board.check([key]) else ""

    def _hold_lifeline(self) -> None:
        """Wait on the previous rank in a ring. Its sockets close when it dies, which ends the wait at once."""
        previous = (self._rank - 1) % self._size
        try:
            if self._size > 1:
                dist.recv(torch.zeros(1), previous, group=self._lifeline)
        except RuntimeError:
            try:
                known, is_first_gone = self._read("broken"), previous == 0
            except RuntimeError:  # the store lives on the first node
                known, is_first_gone = "", True
            self.declare(known or f"Rank {previous} died. {_ADVICE}", is_heir=is_first_gone and not known)

    def _poll(self) -> None:
        """`dcp.load` holds a rank's error until all ranks finish, so news of one travels through the store."""
        aborted: dict[int, float] = {}
        while not self._closed.wait(self.poll_seconds) and not self.broken.is_set():
            turn = self._turn
            try:
                self._on_poll()
                fatal, failure = self._read("broken"), self._read(f"abort/{turn}")
            except RuntimeError:
                self.broken.wait(1)  # the lifeline may name a rank
                fatal, failure = f"Contact with the first node was lost. {_ADVICE}", ""
            with self._lock:
                if failure and turn == self._turn:
                    self._stopping.set()
                    # A rank that waits for the failed one, in a collective of the model's, never gives up by itself.
                    if time.monotonic() - aborted.setdefault(turn, time.monotonic()) > GRACE_SECONDS:
                        fatal = fatal or failure
            if fatal:
                self.declare(fatal)
