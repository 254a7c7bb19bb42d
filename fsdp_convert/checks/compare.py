"""Comparing written tensors with the checkpoint's, a block at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fsdp_convert import thresholds
from fsdp_convert.checks.running import assigning_blame
from fsdp_convert.checks.streaming import require_memory
from fsdp_convert.distributed.group import Group
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.example_input import CannotRun
from fsdp_convert.libraries.state import KeyMatch
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import is_copy, sample_differs
from fsdp_convert.tensors.computed import Rescaled, is_merged
from fsdp_convert.tensors.dtypes import FLOATS, HALVES, dtype_name, raw_bytes
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.quantised import Dequantised
from fsdp_convert.tensors.rounding import Noise, grid_steps
from fsdp_convert.tensors.stored import Stored, leaves

_UNTRAINED = "equal to the base, so untrained"


@dataclass
class Findings:
    faults: dict[str, list[str]] = field(default_factory=dict)  # what is wrong -> with which tensors
    count: int = 0
    is_merge: bool = False
    rounded_to: str | None = None
    equals_base: bool = False  # in all the tensors that the base has too

    def require_equal(self, output: str, checkpoint: str) -> Check:
        if self.faults:
            listed = "".join(f"\n- {kind} ({len(names)}): {some(names, 8)}" for kind, names in self.faults.items())
            hint = " A merge with another lora_alpha, or into another base, looks like this." * self.is_merge
            raise VerificationError(
                f"{output} does not hold the training in {checkpoint}.{hint} Keep the checkpoint, and "
                f"convert it again.{listed}"
            )
        rounding = f", once rounded to {self.rounded_to}" if self.rounded_to else ""
        return Check("values", "passed", f"{counted(self.count, 'tensor')} equal to the checkpoint's{rounding}")


@dataclass(frozen=True)
class _FarValues:
    """How many values went to the further of their two neighbours, and how many stochastic rounding sends there.

    Under half a step, the further neighbour lies in the update's direction. So this is the projection of the written
    change on the update, in steps: no merge gives none of it, and twice the alpha gives twice as much.
    """

    found: float = 0.0
    expected: float = 0.0
    variance: float = 0.0

    def __add__(self, other: "_FarValues") -> "_FarValues":
        return _FarValues(self.found + other.found, self.expected + other.expected, self.variance + other.variance)

    def is_plausible(self, tensors: int = 1) -> bool:
        """Bernstein's bound, which also holds for a few values. A tensor is counted only if it has one such value."""
        sigmas = thresholds.ROUNDING_SIGMAS
        by_chance = sigmas * math.sqrt(self.variance) + sigmas**2 / 3 + tensors
        return abs(self.found - self.expected) <= by_chance + thresholds.ROUNDING_BIAS * self.expected


class _Outcome(NamedTuple):
    fault: str | None = None
    rounded_to: str | None = None
    far: _FarValues | None = None  # if it was not rounded to nearest


class _Task(NamedTuple):
    name: str
    written: Lazy
    source: Lazy
    start: Lazy | None  # the base's
    merge: "_Merge | None"


def compare(
    written: dict[str, Lazy],
    expected: dict[str, Lazy],
    group: Group,
    base: dict[str, Lazy] | None = None,
    unmerged: dict[str, Lazy] | None = None,
) -> Findings:
    """Each rank compares some of the tensors. `unmerged` holds the frozen weights, where `expected` is a merge."""
    result = Findings(is_merge=unmerged is not None)
    match = KeyMatch(written, {name: source.shape for name, source in expected.items()})
    faults = dict.fromkeys(match.missing, "missing") | dict.fromkeys(match.wrong_shape, "of another shape")
    tasks: dict[tuple[Lazy, Lazy], _Task] = {}
    for name in [name for name in expected if name not in faults]:
        tensor, source = written[name], expected[name]
        if source.dtype in FLOATS and tensor.dtype not in FLOATS:
            faults[name] = "of another type"
        elif (tensor, source) not in tasks:
            start, frozen = (_like(source, tensors, name) for tensors in (base, unmerged))
            merge = _Merge(source, frozen) if source.dtype in FLOATS and is_merged(source) else None
            tasks[tensor, source] = _Task(name, tensor, source, start, merge)
    by_size = sorted(tasks.values(), key=lambda task: task.source.numel)
    shares = group.scatter(_compare_share, [by_size[rank :: group.size] for rank in range(group.size)])
    outcomes = {name: outcome for share in shares for name, outcome in share.items()}
    faults |= {name: outcome.fault for name, outcome in outcomes.items() if outcome.fault}
    far = {name: outcome.far for name, outcome in outcomes.items() if outcome.far}
    if not sum(far.values(), _FarValues()).is_plausible(len(far)):  # together they show a smaller bias than each alone
        faults |= dict.fromkeys(far, "different")
    pairs = [(task.written, task.start) for task in tasks.values() if task.start]
    if pairs and not any(sample_differs(*pair) for pair in pairs) and all(is_copy(*pair) for pair in pairs):
        result.equals_base = True  # a merge's slack must not cover for an update that was never added
        faults |= {task.name: _UNTRAINED for task in tasks.values() if not is_copy(task.written, task.source)}
    for name in filter(faults.__contains__, expected):
        result.faults.setdefault(faults[name], []).append(name)
    result.count = len(tasks)
    result.rounded_to = " and ".join(sorted({each.rounded_to for each in outcomes.values() if each.rounded_to})) or None
    return result


def _compare_share(group: Group, tasks: list[_Task]) -> dict[str, _Outcome]:
    outcomes = {}
    for task in tasks:
        group.check()
        outcomes[task.name] = (
            _compare_codes(task, task.written) if isinstance(task.written, Dequantised) else _compare_one(task)
        )
        for read in (task.source, task.written):
            read.release_all()
    return outcomes


def _like(source: Lazy, tensors: dict[str, Lazy] | None, name: str) -> Lazy | None:
    other = (tensors or {}).get(name)
    return other if other and other.shape == source.shape and source.dtype in FLOATS else None


class _Merge:
    """Right merges differ in their last bit, by the order of the sums and by who rounded what first."""

    def __init__(self, merged: Lazy, frozen: Lazy | None) -> None:
        self.frozen = frozen
        self.is_sum = not any(isinstance(node, Rescaled | InMemory) for node in merged.nodes())

    def slack(self, exact: torch.Tensor, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """How far each value could lie from `exact` before its last rounding, were the merge made in `dtype`."""
        epsilon, slack = torch.finfo(dtype).eps, 1e-5 * exact.abs().max()
        if self.frozen:  # the weight and the update may each have been rounded before the sum
            before = self.frozen.read(box, exact.dtype)
            slack = slack + (before - before.to(dtype)).abs() + 2 * epsilon * (exact - before).abs().max()
        if not self.is_sum:  # DoRA rounds a norm and a product too
            slack = slack + 2 * epsilon * exact.abs()
        return slack


def _compare_one(task: _Task) -> _Outcome:
    """A tensor must be the checkpoint's, rounded to nearest throughout, or else stochastically."""
    wide = torch.promote_types(task.source.dtype, torch.float32) if task.source.dtype in FLOATS else task.source.dtype
    dtype, rounded_to = task.written.dtype, None
    for box in task.source.blocks():
        exact, found = task.source.read(box, wide), task.written.read(box)
        if torch.equal(found.to(wide), exact):
            continue
        if dtype in FLOATS and dtype.itemsize < wide.itemsize:
            rounded_to = dtype_name(dtype)
        if found.isnan().any() or (rounded_to and (found.isinf() & exact.isfinite()).any()):
            return _Outcome("NaN or overflowed")
        if not _is_nearest(task, found, exact, box):
            break
    else:
        return _Outcome(None, rounded_to)
    if dtype in HALVES and (far := _far_values(task)) and far.is_plausible():
        return _Outcome(None, dtype_name(dtype), far)
    is_untrained = task.start is not None and is_copy(task.written, task.start)
    return _Outcome(_UNTRAINED if is_untrained else "different")


def _compare_codes(task: _Task, written: Dequantised) -> _Outcome:
    noise = Noise(task.name, written.shape)
    if all(written.is_rounding_of(task.source.read(box, torch.float32), box, noise) for box in task.source.blocks()):
        return _Outcome(None, written.form.name)
    return _Outcome("different")


def _is_nearest(task: _Task, found: torch.Tensor, exact: torch.Tensor, box: Box) -> bool:
    if task.merge is None:
        return torch.equal(found, exact.to(found.dtype))
    slack = task.merge.slack(exact, box, found.dtype)
    return bool(((found >= (exact - slack).to(found.dtype)) & (found <= (exact + slack).to(found.dtype))).all())


def _far_values(task: _Task) -> _FarValues | None:
    """None if some value is neither of the exact value's two neighbours."""
    dtype, total = task.written.dtype, _FarValues()
    limits = torch.finfo(dtype)
    for box in task.source.blocks():
        exact, found = task.source.read(box, torch.float32), task.written.read(box, torch.float32)
        slack = task.merge.slack(exact, box, dtype) if task.merge else 0.0
        steps, nearest = grid_steps(exact, limits.eps, limits.tiny), exact.to(dtype)
        below, above = ((exact - slack) / steps).floor_() * steps, ((exact + slack) / steps).ceil_() * steps
        is_neighbour = (below <= found) & (found <= above) & found.isfinite()
        if not (is_neighbour | (found == exact)).all():
            return None
        chances = ((exact - nearest).abs_() / steps).nan_to_num_(0.0, 0.0)
        total += _FarValues(float((found != nearest).sum()), float(chances.sum()), float((chances - chances**2).sum()))
    return total


def cross_check(tensors: Iterable[Lazy], group: Group) -> Check:
    """Our reader against one that shares none of its code. Each rank takes some of the tensors."""
    stored = [leaf for leaf in leaves(tensors) if leaf.numel]
    results = group.scatter(_read_twice, [stored[rank :: group.size] for rank in range(group.size)])
    if obstacle := next((obstacle for _, obstacle in results if obstacle), None):
        return Check("second reading", "not run", obstacle)
    if not (count := sum(count for count, _ in results)):
        return Check("second reading", "not applicable", "torch has no reader that takes this layout safely")
    share = f"{count:,} of " if count < len(stored) else ""
    return Check("second reading", "passed", f"torch's own reader agrees on {share}{counted(len(stored), 'tensor')}")


def _read_twice(group: Group, stored: list[Stored]) -> tuple[int, str | None]:
    """How many tensors were compared, and what stopped that, if anything did."""
    count = 0
    for leaf in stored:
        group.check()
        try:
            with assigning_blame():
                require_memory(2 * leaf.nbytes, leaf.name)
                other = leaf.chunks.read_with_torch(leaf)
        except CannotRun as error:
            return count, str(error)
        if other is None:
            continue
        for box in leaf.blocks():
            if raw_bytes(leaf.read(box)).tobytes() != raw_bytes(other[box.slices].contiguous()).tobytes():
                raise VerificationError(
                    f"torch's own reader gives other values for {leaf.name} than fsdp-convert does. "
                    "Keep the checkpoint, and report this as a bug."
                )
        leaf.release()
        count += 1
    return count, None
