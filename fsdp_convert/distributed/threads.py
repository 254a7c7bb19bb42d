"""Calls that can be abandoned. Nothing interrupts a wait inside a collective, so another thread does the waiting."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue

import torch

from fsdp_convert.distributed.group import Result

Inbox = SimpleQueue[Callable[[], None]]
# Threads are kept for the next call: without a GPU, a CUDA build of torch 2.11 crashes on DTensors once the first
# thread that used them has ended.
_idle: list[Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()


def _idle_thread() -> Inbox:
    with suppress(IndexError):
        return _idle.pop()
    inbox: Inbox = SimpleQueue()
    threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    return inbox


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def _use_gpu(index: int | None) -> None:
    if index not in (None, _current_gpu()):
        torch.cuda.set_device(index)


def call_in_thread(function: Callable[[], Result], check: Callable[[], object] = lambda: None) -> Result:
    """Call `function` on another thread and return its result. It is abandoned as soon as `check` raises."""
    outcome: Future[tuple[Result, int | None]] = Future()
    inbox, callers_gpu = _idle_thread(), _current_gpu()

    def call() -> None:
        try:
            _use_gpu(callers_gpu)
            outcome.set_result((function(), _current_gpu()))
        except BaseException as error:
            outcome.set_exception(error)

    inbox.put(call)
    while not wait([outcome], 0.05).done:
        check()
    _idle.append(inbox)
    result, gpu = outcome.result()
    _use_gpu(gpu)  # the current GPU is per thread, and a sharded model needs the one that it was made on
    return result
