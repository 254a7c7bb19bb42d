"""Comparing written tensors with the checkpoint's, and both with the base's, a band at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from fsdp_convert.errors import VerificationError
from fsdp_convert.findings import Check, Notes
from fsdp_convert.tensors.computed import LowRank
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name, is_lossy, raw_bytes
from fsdp_convert.tensors.lazy import Held, Lazy
from fsdp_convert.tensors.stored import Stored
from fsdp_convert.verification.forward import attempt
from fsdp_convert.verification.streaming import require_memory
from fsdp_convert.wording import counted, some


@dataclass
class Comparison:
    faults: dict[str, list[str]] = field(default_factory=dict)  # what is wrong -> with which tensors
    count: int = 0
    rounded_to: torch.dtype | None = None
    base: float = 0.0  # sums of squares, over the tensors that the base has too
    update: float = 0.0
    error: float = 0.0
    moved: float = 0.0  # of the written tensors from the base's

    def require_equal(self, output: str, checkpoint: str) -> Check:
        if self.faults:
            listed = "".join(f"\n- {kind} ({len(names)}): {some(names, 8)}" for kind, names in self.faults.items())
            raise VerificationError(
                f"{output} does not hold the training in {checkpoint}. Keep the checkpoint, and "
                f"convert it again.{listed}"
            )
        rounding = f", once rounded to {dtype_name(self.rounded_to)}" if self.rounded_to else ""
        return Check("values", "passed", f"{counted(self.count, 'tensor')} equal to the checkpoint's{rounding}")

    def report_update(self, notes: Notes) -> Check:
        if not self.base:
            return Check("update", "not run", "there are no base weights to measure the update from")
        if not self.moved:
            reason = (
                "rounding removed the whole update; --dtype float32 keeps it" if self.update else "nothing was trained"
            )
            notes.add("warning", f"the output equals the base: {reason}")
        detail = f"training moved the weights by {_percent(self.update, self.base)} of their norm"
        if self.error and self.update and self.rounded_to:
            detail += f"; the cast's error is {_percent(self.error, self.update)} of that update"
            if self.moved and self.error > self.update / 4:
                notes.add(
                    "warning",
                    f"rounding to {dtype_name(self.rounded_to)} swamps the update: its error is "
                    f"{_percent(self.error, self.update)} of what training changed. --dtype float32 keeps it",
                )
        return Check("update", "passed", detail)


def _percent(squares: float, of: float) -> str:
    share = 100 * math.sqrt(squares / of)
    return f"{share:,.0f}%" if share >= 10 else f"{share:.2g}%"


def _squares(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).square().sum())


def compare(written: dict[str, Lazy], expected: dict[str, Lazy], base: dict[str, Lazy]) -> Comparison:
    result, seen = Comparison(), set()
    for name, source in expected.items():
        if (tensor := written.get(name)) is None or tensor.shape != source.shape:
            result.faults.setdefault("missing" if tensor is None else "of another shape", []).append(name)
        elif (tensor, source) not in seen:
            seen.add((tensor, source))
            start = base[name] if name in base and base[name].shape == source.shape else None
            if fault := _compare_one(tensor, source, start if source.dtype in FLOATS else None, result):
                result.faults.setdefault(fault, []).append(name)
            source.release_all()
    result.count = len(seen)
    return result


def _compare_one(tensor: Lazy, source: Lazy, start: Lazy | None, result: Comparison) -> str | None:
    # Merges agree only to the last bit or two, which depend on the order of the sums and on who rounded when.
    is_merged = any(isinstance(node, LowRank | Held) for node in source.nodes()) and tensor.dtype in FLOATS
    if tensor.dtype in FLOATS and is_lossy(torch.float32 if is_merged else source.dtype, tensor.dtype):
        result.rounded_to = tensor.dtype
    wide = torch.float32 if source.dtype in FLOATS[:3] else source.dtype
    is_same, moved = True, 0.0
    for box in source.bands():
        exact, found = source.read(box, wide), tensor.read(box)
        wanted = exact.to(found.dtype)
        before = start.read(box, wide) if start else None
        if is_merged:
            slack = torch.finfo(found.dtype).eps * (exact.abs() + (0 if before is None else (exact - before).abs()))
            is_same &= bool(((found.to(wide) - exact).abs() <= slack + 1e-5 * exact.abs().max()).all())
        else:
            is_same &= torch.equal(found, wanted)
        if before is not None:
            moved += _squares(found.to(wide) - before.to(found.dtype).to(wide))
            result.base += _squares(before)
            result.update += _squares(exact - before)
            result.error += _squares(found.to(wide) - exact)
    result.moved += moved
    return None if is_same else "equal to the base, so untrained" if start and not moved else "different"


def check_second_reading(tensors: Iterable[Lazy]) -> Check:
    """Our reader against the format's own library, which shares none of its code."""
    leaves = [
        node
        for node in {node: None for tensor in tensors for node in tensor.nodes()}
        if isinstance(node, Stored) and node.numel
    ]
    for leaf in leaves:

        def read_again(leaf: Stored = leaf) -> torch.Tensor | None:
            require_memory(2 * leaf.nbytes, leaf.name)
            return leaf.chunks.second_reading(leaf)

        if not isinstance(other := attempt(read_again), torch.Tensor):
            return Check(
                "second reading", "not run", other or "torch has no reader that takes this layout safely and correctly"
            )
        for box in leaf.bands():
            if raw_bytes(leaf.read(box)).tobytes() != raw_bytes(other[box.slices].contiguous()).tobytes():
                raise VerificationError(
                    f"torch's own reader gives other values for {leaf.name} than fsdp-convert does. "
                    "Keep the checkpoint, and report this as a bug."
                )
        leaf.release()
    return Check("second reading", "passed", f"torch's own reader agrees on {counted(len(leaves), 'tensor')}")
