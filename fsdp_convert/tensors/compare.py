"""Comparing two lazy tensors, a block at a time. A sample may show a difference, but never equality."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import FLOATS, raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import sample_box
from fsdp_convert.tensors.stored import Stored

_SAMPLE_NUMEL = 4096
_SUMMING_ERROR = 1e-5  # of a float32 matrix product, by the order of its terms


def same_values(first: Lazy, second: Lazy) -> bool:
    """Whether every value is equal. Data is read only where checksums cannot tell, and up to the first difference."""
    if first is second or first.shape != second.shape:
        return first is second
    if isinstance(first, Stored) and isinstance(second, Stored):
        signature = first.signature()
        if signature is not None and signature == second.signature():
            return True
    # The sample comes first, because it tells most tensors apart at the cost of one small read.
    return all(_are_equal(first.read(box), second.read(box)) for box in [*_sample(first), *first.blocks()])


def is_copy(copy: Lazy, original: Lazy) -> bool:
    """Whether every value is the original's, either exactly or after a load in bfloat16 or float16."""
    return _is_copy_within(copy, original, [*_sample(copy), *copy.blocks()])


def sample_differs(copy: Lazy, original: Lazy) -> bool:
    """Whether a few values already show that `is_copy` is false. If they do not, nothing is known."""
    return not _is_copy_within(copy, original, _sample(copy))


def is_rounding_of(copy: Lazy, original: Lazy, *, whole: bool) -> bool:
    """Whether they are as close as two results of one sum are, in the narrowest dtype that holds the copy's values."""
    for box in copy.blocks() if whole else _sample(copy):
        found, exact = copy.read(box, torch.float32), original.read(box, torch.float32)
        dtype = next(dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if _fits(found, dtype))
        if not _norm(found - exact) <= max(torch.finfo(dtype).eps, _SUMMING_ERROR) * _norm(exact):
            return False
    return True


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return _are_equal(values, values.to(dtype).to(values.dtype))


def _sample(tensor: Lazy) -> list[Box]:
    return [sample_box(Box.whole(tensor.shape), _SAMPLE_NUMEL)] if tensor.numel > _SAMPLE_NUMEL else [*tensor.blocks()]


def _is_copy_within(copy: Lazy, original: Lazy, boxes: Iterable[Box]) -> bool:
    if copy.shape != original.shape:
        return False
    loaded_as = [original.dtype]
    if original.dtype in FLOATS and copy.dtype in FLOATS:
        # A dequantised weight has more bits than its dtype, so the original is read as wide as the copy.
        loaded_as = [torch.promote_types(original.dtype, copy.dtype), torch.bfloat16, torch.float16]
    wide = loaded_as[0]
    for box in boxes:
        found, exact = copy.read(box), original.read(box, wide)
        while not _are_equal(found, exact.to(loaded_as[0]).to(found.dtype) if found.dtype in FLOATS else exact):
            if not (loaded_as := loaded_as[1:]):
                return False
    return True


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tensors of one dtype are compared as bytes, so that a NaN equals itself."""
    if first.dtype == second.dtype:
        return raw_bytes(first).tobytes() == raw_bytes(second).tobytes()
    return torch.equal(*_widened(first, second))


@dataclass
class Change:
    """How far some values lie from others."""

    start: float = 0.0  # the sum of squares of the first values
    moved: float = 0.0  # the sum of squares of the difference
    largest: float = 0.0
    is_rounding: bool = True  # the two are equal once both are cast to the narrower dtype

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """Take in one more block."""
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
            are_floats = first.is_floating_point() and second.is_floating_point()
            self.is_rounding = are_floats and torch.equal(first.to(narrow), second.to(narrow))

    def __add__(self, other: "Change") -> "Change":
        return Change(
            self.start + other.start,
            self.moved + other.moved,
            max(self.largest, other.largest),
            self.is_rounding and other.is_rounding,
        )

    @property
    def relative(self) -> float | None:
        """The norm of the difference over that of the start, or None if that is not finite."""
        if not self.moved:
            return 0.0
        is_finite = self.start and math.isfinite(self.moved) and math.isfinite(self.start)
        return math.sqrt(self.moved / self.start) if is_finite else None


def _widened(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dtypes = {first.dtype, second.dtype}
    wide = torch.float32 if dtypes <= set(FLOATS) - {torch.float64} else torch.float64
    wide = torch.complex128 if any(dtype.is_complex for dtype in dtypes) else wide
    return first.to(wide), second.to(wide)


def _norm(values: torch.Tensor) -> float:
    """float32 is several times faster, so float64 is used only where squares overflowed or vanished."""
    norm = float(values.abs().square_().sum().sqrt())
    return norm if 1e-12 < norm < math.inf else float(values.abs().double().square_().sum().sqrt())
