"""Requests from one rank to another, from any thread at any time."""

import itertools
import pickle
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fsdp_convert.distributed.group import Broken, Result
from fsdp_convert.distributed.threads import call_in_thread
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import cause

_ANNOUNCEMENTS = 0  # the tag under which a rank sends the tag of its request


def send_bytes(data: bytes, rank: int, process_group: Any, tag: int) -> None:
    """Send one or more bytes to a rank that calls `receive_bytes`."""
    dist.send(_number(len(data)), rank, group=process_group, tag=tag)
    dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank, group=process_group, tag=tag)


def receive_bytes(rank: int, process_group: Any, tag: int) -> bytearray:
    dist.recv(length := _number(0), rank, group=process_group, tag=tag)
    data = bytearray(int(length))
    dist.recv(torch.frombuffer(data, dtype=torch.uint8), rank, group=process_group, tag=tag)
    return data


def _number(value: int) -> torch.Tensor:
    return torch.tensor([value], device="cpu")


class Exchange:
    """`verbs` are the functions that other ranks may have this one call. `check` raises once the job has failed."""

    def __init__(self, process_group: Any, verbs: Iterable[Callable[..., Any]], check: Callable[[], None]) -> None:
        self._process_group, self._check = process_group, check
        self._verbs = {verb.__name__: verb for verb in verbs}
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._requests = itertools.count()
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()

    def ask(self, rank: int, verb: Callable[..., Result], *arguments: Any) -> Result:
        """Have a rank call its own `verb`. A failure there is raised here as a `CheckpointError`."""
        if rank == self._rank:
            return verb(*arguments)
        self._check()
        try:
            answer: Result | CheckpointError = call_in_thread(
                partial(self._request, rank, verb, arguments), self._check
            )
        except RuntimeError as error:
            raise Broken(f"Rank {self._rank} cannot reach rank {rank}. Check the network, then run again.") from error
        if isinstance(answer, CheckpointError):
            raise answer
        return answer

    def close(self) -> None:
        """Every rank calls this, once none will ask again."""
        if self._size > 1:
            self._announce((self._rank + 1) % self._size, _ANNOUNCEMENTS)
        self._server.join()

    def _request(self, rank: int, verb: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A request has an odd tag and its answer the next, so that two ranks can ask each other at once."""
        tag = 1 + 2 * (next(self._requests) % (1 << 29))
        self._announce(rank, tag)
        send_bytes(pickle.dumps((verb.__name__, arguments)), rank, self._process_group, tag)
        return pickle.loads(receive_bytes(rank, self._process_group, tag + 1))

    def _announce(self, rank: int, tag: int) -> None:
        dist.send(_number(tag), rank, group=self._process_group, tag=_ANNOUNCEMENTS)

    def _serve(self) -> None:
        with suppress(RuntimeError):  # the monitor reports a dead peer
            while self._size > 1:
                asker = dist.recv(tag := _number(0), group=self._process_group, tag=_ANNOUNCEMENTS)
                if int(tag) == _ANNOUNCEMENTS:
                    return
                threading.Thread(target=self._answer, args=(asker, int(tag)), daemon=True).start()

    def _answer(self, asker: int, tag: int) -> None:
        with suppress(RuntimeError):
            verb, arguments = pickle.loads(receive_bytes(asker, self._process_group, tag))
            try:
                answer = self._verbs[verb](*arguments)
            except Exception as error:  # the asker waits for an answer, whatever went wrong
                reason = error if isinstance(error, CheckpointError) else cause(error)
                answer = CheckpointError(f"On the node of rank {self._rank}: {reason}")
            send_bytes(pickle.dumps(answer), asker, self._process_group, tag + 1)
