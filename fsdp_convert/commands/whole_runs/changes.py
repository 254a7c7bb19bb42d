"""Measuring how far tensors differ, a band at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from fsdp_convert.commands.run import Run
from fsdp_convert.engine.workers import Job, run_jobs
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy

Pair = tuple[Lazy, Lazy]


@dataclass
class Change:
    """The difference between two tensors of one shape."""

    is_float: bool
    start: float = 0.0  # the first tensor's sum of squares
    moved: float = 0.0  # the difference's
    largest: float = 0.0
    is_rounding: bool = True  # the two are equal once both are cast to the narrower dtype

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """Take in one more band."""
        before, after = _widened(first, second)
        if not math.isfinite(norm := _norm(before)):  # as in a mask, where an infinity that stays is no change
            stayed = ((before == after) | (before.isnan() & after.isnan())) & ~before.isfinite()
            before, after = before.masked_fill(stayed, 0), after.masked_fill(stayed, 0)
            norm = _norm(before)
        self.start += norm * norm
        if torch.equal(before, after):
            return
        difference = (after - before).abs().nan_to_num_(math.inf, math.inf)
        norm = _norm(difference)
        self.moved += norm * norm
        self.largest = max(self.largest, float(difference.max()))
        if self.is_rounding:
            narrow = min(second.dtype, first.dtype, key=lambda dtype: dtype.itemsize)
            self.is_rounding = self.is_float and torch.equal(first.to(narrow), second.to(narrow))


def _widened(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dtypes = {first.dtype, second.dtype}
    wide = torch.float32 if dtypes <= set(FLOATS) - {torch.float64} else torch.float64
    wide = torch.complex128 if any(dtype.is_complex for dtype in dtypes) else wide
    return first.to(wide), second.to(wide)


def _norm(values: torch.Tensor) -> float:
    """float32 is several times faster, so float64 is used only where squares overflowed or vanished."""
    norm = float(values.abs().square_().sum().sqrt())
    return norm if 1e-12 < norm < math.inf else float(values.abs().double().square_().sum().sqrt())


def relative_change(changes: Iterable[Change]) -> float | None:
    """The norm of the difference over that of the start, or None if that is not finite."""
    start = moved = 0.0
    for change in changes:
        start, moved = start + change.start, moved + change.moved
    if not moved:
        return 0.0
    return math.sqrt(moved / start) if start and math.isfinite(moved) and math.isfinite(start) else None


def measure(pairs: Iterable[Pair], threads: int | None, run: Run) -> dict[Pair, Change]:
    """Read each distinct pair once, checking its checksums on the way."""
    changes = {pair: Change(all(tensor.dtype.is_floating_point for tensor in pair)) for pair in pairs}
    total, done = sum(first.nbytes for first, _ in changes), 0

    def compare(first: Lazy, second: Lazy) -> Callable[[], None]:
        nonlocal done
        for box in first.bands():
            run.group.check()
            changes[first, second].add(first.read(box), second.read(box))
            done += box.numel * first.dtype.itemsize
            run.progress.progress(min(done, total), total)
        first.release_all()
        return second.release_all

    run_jobs((Job(24 * pair[0].band_numel, partial(compare, *pair)) for pair in changes), run.group, threads)
    return changes
