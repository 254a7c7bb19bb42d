"""Comparing written tensors with the checkpoint's, and both with the base's, a block at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fsdp_convert.checks.running import assigning_blame
from fsdp_convert.checks.streaming import require_memory
from fsdp_convert.distributed.group import Group
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.example_input import CannotRun
from fsdp_convert.libraries.state import KeyMatch
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check, Notes
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import Change
from fsdp_convert.tensors.computed import LowRank, Rescaled
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name, raw_bytes
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.stored import Stored, leaves


@dataclass
class Findings:
    faults: dict[str, list[str]] = field(default_factory=dict)  # what is wrong -> with which tensors
    count: int = 0
    is_merge: bool = False
    rounded_to: torch.dtype | None = None
    # These are over the tensors that the base has too.
    update: Change = field(default_factory=Change)  # from the base to the checkpoint
    error: Change = field(default_factory=Change)  # from the checkpoint to the output
    has_moved: bool = False  # the output is more than the base, rounded

    def add(self, other: "Findings") -> None:
        """Take in the measurements of other tensors."""
        self.rounded_to = self.rounded_to or other.rounded_to
        self.update += other.update
        self.has_moved |= other.has_moved
        self.error += other.error

    def require_equal(self, output: str, checkpoint: str) -> Check:
        if self.faults:
            listed = "".join(f"\n- {kind} ({len(names)}): {some(names, 8)}" for kind, names in self.faults.items())
            hint = " A merge with another lora_alpha, or into another base, looks like this." * self.is_merge
            raise VerificationError(
                f"{output} does not hold the training in {checkpoint}.{hint} Keep the checkpoint, and "
                f"convert it again.{listed}"
            )
        rounding = f", once rounded to {dtype_name(self.rounded_to)}" if self.rounded_to else ""
        return Check("values", "passed", f"{counted(self.count, 'tensor')} equal to the checkpoint's{rounding}")

    def report_update(self, notes: Notes) -> Check:
        base, update, error = self.update.start, self.update.moved, self.error.moved
        if not base:
            return Check("update", "not applicable", "there are no base weights to measure the update from")
        if not self.has_moved:
            reason = "rounding removed the whole update; --dtype float32 keeps it" if update else "nothing was trained"
            notes.add("warning", "equals-base", f"the output equals the base: {reason}")
        detail = f"training moved the weights by {_percent(update, base)} of their norm"
        if error and update and self.rounded_to:
            detail += f"; the cast's error is {_percent(error, update)} of that update"
            if self.has_moved and error > update / 4:
                notes.add(
                    "warning",
                    "update-rounded-away",
                    f"rounding to {dtype_name(self.rounded_to)} swamps the update: its error is "
                    f"{_percent(error, update)} of what training changed. --dtype float32 keeps it",
                )
        return Check("update", "passed", detail)


def _percent(squares: float, of: float) -> str:
    share = 100 * math.sqrt(squares / of)
    return f"{share:,.0f}%" if share >= 10 else f"{share:.2g}%"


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
            merge = _Merge(source, frozen) if unmerged is not None and _is_computed(source) else None
            tasks[tensor, source] = _Task(name, tensor, source, start, merge)
    by_size = sorted(tasks.values(), key=lambda task: task.source.numel)
    for found, sums in group.scatter(_compare_share, [by_size[rank :: group.size] for rank in range(group.size)]):
        faults |= found
        result.add(sums)
    for name in filter(faults.__contains__, expected):
        result.faults.setdefault(faults[name], []).append(name)
    result.count = len(tasks)
    return result


def _compare_share(group: Group, tasks: list[_Task]) -> tuple[dict[str, str], Findings]:
    """What is wrong with each faulty tensor, and the sums over all."""
    faults, sums = {}, Findings()
    for task in tasks:
        group.check()
        if fault := _compare_one(task.written, task.source, task.start, task.merge, sums):
            faults[task.name] = fault
    return faults, sums


def _like(source: Lazy, tensors: dict[str, Lazy] | None, name: str) -> Lazy | None:
    other = (tensors or {}).get(name)
    return other if other and other.shape == source.shape and source.dtype in FLOATS else None


def _is_computed(source: Lazy) -> bool:
    return source.dtype in FLOATS and any(isinstance(node, LowRank | InMemory) for node in source.nodes())


class _Merge:
    """Right merges differ in their last bit, by the order of the sums and by who rounded what first."""

    def __init__(self, merged: Lazy, frozen: Lazy | None) -> None:
        self.frozen = frozen
        self.is_sum = not any(isinstance(node, Rescaled | InMemory) for node in merged.nodes())

    def allows(self, found: torch.Tensor, exact: torch.Tensor, box: Box) -> bool:
        """Whether `found` is the rounding of a value that `exact` could become, were the merge made in its dtype."""
        epsilon, slack = torch.finfo(found.dtype).eps, 1e-5 * exact.abs().max()
        if self.frozen:  # the weight and the update may each have been rounded before the sum
            before = self.frozen.read(box, exact.dtype)
            slack = slack + (before - before.to(found.dtype)).abs() + 2 * epsilon * (exact - before).abs().max()
        if not self.is_sum:  # DoRA rounds a norm and a product too
            slack = slack + 2 * epsilon * exact.abs()
        return bool(((found >= (exact - slack).to(found.dtype)) & (found <= (exact + slack).to(found.dtype))).all())


def _compare_one(tensor: Lazy, source: Lazy, start: Lazy | None, merge: _Merge | None, result: Findings) -> str | None:
    wide = torch.float32 if source.dtype in FLOATS[:3] else source.dtype
    is_same, is_finite, own = True, True, Findings()
    for box in source.blocks():
        exact, found = source.read(box, wide), tensor.read(box)
        widened = found.to(wide)
        if not torch.equal(widened, exact):
            is_same &= merge.allows(found, exact, box) if merge else torch.equal(found, exact.to(found.dtype))
            if found.dtype in FLOATS and found.itemsize < wide.itemsize:
                is_finite &= not (found.isinf() & exact.isfinite()).any()
                own.rounded_to = found.dtype
            is_finite &= not found.isnan().any()
        if start:
            before = start.read(box, wide)
            own.update.add(before, exact)
            own.has_moved = own.has_moved or not torch.equal(found, before.to(found.dtype))
            own.error.add(exact, widened)
    for read in filter(None, (source, tensor, start)):
        read.release_all()
    result.add(own)
    if not is_finite:
        return "NaN or overflowed"
    return None if is_same else "equal to the base, so untrained" if start and not own.has_moved else "different"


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
