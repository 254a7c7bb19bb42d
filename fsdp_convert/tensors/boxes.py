"""Geometry: boxes within a tensor, and the ways to cut and tile them."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Indices = NDArray[np.int64]


class Box(NamedTuple):
    starts: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.starts, self.sizes))

    def along(self, dim: int, start: int, size: int) -> "Box":
        """This box with another range in one dimension."""
        return Box(
            (*self.starts[:dim], start, *self.starts[dim + 1 :]), (*self.sizes[:dim], size, *self.sizes[dim + 1 :])
        )

    def within(self, origin: Sequence[int]) -> "Box":
        return Box(tuple(start - zero for start, zero in zip(self.starts, origin)), self.sizes)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.starts, other.starts))
        ends = [min(a + m, b + n) for a, m, b, n in zip(self.starts, self.sizes, other.starts, other.sizes)]
        return Box(starts, tuple(max(0, end - start) for start, end in zip(starts, ends)))


def row_major(shape: Sequence[int]) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(index, strides))


def reach(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a view's first element to its last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def is_row_major(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(sizes, strides, row_major(sizes)))


def blocks(shape: Shape, limit: int, cuts: Sequence[int] = ()) -> Iterator[Box]:
    """Consecutive contiguous boxes of at most `limit` elements, which end on one of the rows `cuts` if they can."""
    if 0 in shape:
        return
    if not shape:
        yield Box((), ())
        return
    rows, rest = shape[0], shape[1:]
    step = limit // math.prod(rest)
    if step == 0:
        for row in range(rows):
            for inner in blocks(rest, limit):
                yield Box((row, *inner.starts), (1, *inner.sizes))
        return
    start, zeros = 0, (0,) * len(rest)
    while start < rows:
        end = min(rows, start + step)
        if end < rows and (found := bisect_right(cuts, end)) and cuts[found - 1] > start:
            end = cuts[found - 1]
        yield Box((start, *zeros), (end - start, *rest))
        start = end


def runs(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that hold, in order, the flat elements from `start` up to `stop`."""
    if not shape:
        yield Box((), ())
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (count := (stop - start) // width):
            yield Box.whole(shape).along(0, row, count)
            start += count * width
            continue
        length = min(stop - start, width - column)
        for inner in runs(shape[1:], column, column + length):
            yield Box((row, *inner.starts), (1, *inner.sizes))
        start += length


def tiles(shape: Shape, starts: Indices, sizes: Indices) -> bool:
    """Whether non-empty boxes, sorted by their starts, cover every element exactly once."""
    if 0 in shape or not len(starts):
        return 0 in shape and not len(starts)
    ends, whole = starts + sizes, np.array(shape, dtype=np.int64)
    if (starts < 0).any() or (sizes <= 0).any() or (ends > whole).any() or (ends <= starts).any():
        return False
    cut = np.flatnonzero((sizes != whole).any(axis=0))
    if len(cut) == 0:
        return len(starts) == 1
    lows, highs = starts[:, cut], ends[:, cut]
    if len(cut) == 1:
        return bool(lows[0] == 0 and highs[-1] == whole[cut]) and bool((lows[1:] == highs[:-1]).all())
    # A box is determined by its corners, taken with alternating signs. So boxes sum to the whole tensor
    # exactly when their corners cancel the whole tensor's.
    lows, highs = np.vstack([lows, np.zeros_like(cut)]), np.vstack([highs, whole[cut]])
    weight = np.append(np.ones(len(starts)), -1)
    picks = [np.array(pick) for pick in itertools.product((False, True), repeat=len(cut))]
    corners = np.vstack([np.where(pick, highs, lows) for pick in picks])
    signs = np.concatenate([weight * (-1) ** int(pick.sum()) for pick in picks])
    _, same = np.unique(corners, axis=0, return_inverse=True)
    return not np.bincount(same.reshape(-1), signs).any()
