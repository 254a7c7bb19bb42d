"""Requests from one rank to another, from any thread at any time, each answered with a known number of bytes."""

import itertools
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from fsdp_convert.ranks.group import Broken

_REQUEST_BYTES = 8192  # holds any path
_REQUESTS = 0  # the tag of every request; each answer has its own


def _buffer(length: int) -> torch.Tensor:
    return torch.zeros(length, dtype=torch.uint8, device="cpu")


class Exchange:
    """Each of `verbs` fills the answer that it is given, from the request's arguments."""

    def __init__(self, traffic: Any, verbs: dict[str, Callable[..., None]]) -> None:
        self._traffic, self._verbs = traffic, verbs
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._tags = itertools.count()
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()

    def ask(self, rank: int, verb: str, arguments: list[Any], length: int) -> memoryview | None:
        """The answer, or None if the verb failed there."""
        tag, reply = 1 + next(self._tags) % (1 << 30), _buffer(1 + length)
        try:
            arrival = dist.irecv(reply, rank, group=self._traffic, tag=tag)
            self._send(rank, [verb, arguments, length, tag])
            assert arrival is not None
            arrival.wait()
        except RuntimeError as error:
            raise Broken(f"rank {rank} does not answer") from error
        data = reply.numpy().data
        return data[1:] if data[0] else None

    def close(self) -> None:
        """Every rank calls this, once none will ask again."""
        if self._size > 1:
            self._send((self._rank + 1) % self._size, None)
        self._server.join()

    def _send(self, rank: int, request: Any) -> None:
        text = bytearray(json.dumps(request).encode().ljust(_REQUEST_BYTES))
        dist.send(torch.frombuffer(text, dtype=torch.uint8), rank, group=self._traffic, tag=_REQUESTS)

    def _serve(self) -> None:
        with suppress(RuntimeError):  # a dead peer is reported by the watch
            while self._size > 1:
                text = _buffer(_REQUEST_BYTES)
                asker = dist.recv(text, group=self._traffic, tag=_REQUESTS)
                if (request := json.loads(text.numpy().tobytes())) is None:
                    return
                threading.Thread(target=self._answer, args=(asker, *request), daemon=True).start()

    def _answer(self, asker: int, verb: str, arguments: list[Any], length: int, tag: int) -> None:
        reply = _buffer(1 + length)
        with suppress(Exception):  # the asker waits for a reply, whatever went wrong
            self._verbs[verb](reply.numpy().data[1:], *arguments)
            reply[0] = 1
        with suppress(RuntimeError):
            dist.send(reply, asker, group=self._traffic, tag=tag)
