"""Telling which ranks have gone silent: frozen, cut off from the network, or never started."""

import time
from collections.abc import Iterable

from fsdp_convert.messages import some, spans

WARN_SECONDS = 30.0
GIVE_UP_SECONDS = 210.0  # torchrun waits 30 s more before it kills a frozen rank, so the job ends within five minutes
_LONGEST_TICK = 2.0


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
