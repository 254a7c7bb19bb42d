"""Lazy tensors that rearrange others: slices, joins, permutations and reshapes."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch

from fsdp_convert.tensors.boxes import Box, Shape, dot, row_major, runs
from fsdp_convert.tensors.lazy import Lazy, cast

# A block of a transposed matrix takes a few columns from every stored row, so it pays to take many at once.
_TRANSPOSED_BLOCK = 8 << 20
_FEW_PARTS = 4  # a cut across a join is made in each part, which is cheap only where they are few


class Slice(Lazy):
    def __init__(self, source: Lazy, dim: int, start: int, size: int) -> None:
        self.sources, self.dim, self.start, self.dtype = (source,), dim, start, source.dtype
        self.shape = Box.whole(source.shape).along(dim, start, size).sizes

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        if dim == self.dim:
            return narrow(self.sources[0], dim, self.start + start, size)
        part = self.sources[0].narrowed(dim, start, size)
        return part and narrow(part, self.dim, self.start, self.shape[self.dim])

    def fill(self, box: Box, out: torch.Tensor) -> None:
        self.sources[0].fill(box.along(self.dim, box.starts[self.dim] + self.start, box.sizes[self.dim]), out)


class Concat(Lazy):
    def __init__(self, parts: Sequence[Lazy], dim: int) -> None:
        self.sources, self.dim, self.dtype = tuple(parts), dim, parts[0].dtype
        for shape, dtype in {(part.shape, part.dtype) for part in parts}:
            if Box.whole(shape).along(dim, 0, 0) != Box.whole(parts[0].shape).along(dim, 0, 0):
                raise ValueError(f"shapes {list(parts[0].shape)} and {list(shape)} do not join")
            self.dtype = dtype if dtype == self.dtype else torch.promote_types(self.dtype, dtype)
        self.edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
        self.shape = Box.whole(parts[0].shape).along(dim, 0, self.edges[-1]).sizes

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        if dim != self.dim:
            is_cheap = len(self.sources) <= _FEW_PARTS
            return concat([narrow(part, dim, start, size) for part in self.sources], self.dim) if is_cheap else None
        pieces, at = [], start
        while at < start + size:
            part = bisect_right(self.edges, at) - 1
            end = min(start + size, self.edges[part + 1])
            pieces.append(narrow(self.sources[part], dim, at - self.edges[part], end - at))
            at = end
        return cast(concat(pieces, dim), self.dtype)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        first = at = box.starts[self.dim]
        stop = first + box.sizes[self.dim]
        while at < stop:
            part = bisect_right(self.edges, at) - 1
            size = min(stop, self.edges[part + 1]) - at
            piece = box.along(self.dim, at - self.edges[part], size)
            self.sources[part].fill(piece, out.narrow(self.dim, at - first, size))
            at += size


class Permute(Lazy):
    def __init__(self, source: Lazy, order: Sequence[int]) -> None:
        self.sources, self.order, self.dtype = (source,), order, source.dtype
        self.shape = tuple(source.shape[dim] for dim in order)
        self.inverse = sorted(range(len(order)), key=lambda dim: order[dim])

    @property
    def block_numel(self) -> int:
        moves_columns = self.inverse[-1] != len(self.shape) - 1
        return max(super().block_numel, _TRANSPOSED_BLOCK if moves_columns else 0)

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        part = self.sources[0].narrowed(self.order[dim], start, size)
        return part and Permute(part, self.order)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        starts, sizes = (tuple(values[dim] for dim in self.inverse) for values in box)
        self.sources[0].fill(Box(starts, sizes), out.permute(self.inverse))


class Reshape(Lazy):
    def __init__(self, source: Lazy, shape: Sequence[int]) -> None:
        if prod(shape) != source.numel:
            raise ValueError(f"shape {list(source.shape)} cannot become {list(shape)}")
        self.sources, self.shape, self.dtype = (source,), tuple(shape), source.dtype
        self.groups = _groups(self.shape, source.shape) if source.numel else []

    @property
    def only_flattens(self) -> bool:
        """Whether each of its dimensions is a run of the source's."""
        return len(self.groups) == len(self.shape) + 1

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        source, before = self.sources[0], prod(self.shape[:dim])
        for theirs, length in enumerate(source.shape):
            if length == self.shape[dim] and prod(source.shape[:theirs]) == before:  # the reshape leaves it alone
                part = source.narrowed(theirs, start, size)
                return part and reshape(part, (*self.shape[:dim], size, *self.shape[dim + 1 :]))
        return None

    def fill(self, box: Box, out: torch.Tensor) -> None:
        source = self.sources[0]
        if box.sizes == self.shape and out.is_contiguous():
            source.fill(Box.whole(source.shape), out.view(source.shape))
            return
        cover, lengths, choices = box, [], []
        for own, theirs in self.groups:
            # Within a group, widen the box to one run of flat elements, and find that run in the source.
            first = next((dim for dim in range(own.start, own.stop) if box.sizes[dim] > 1), own.stop)
            for dim in range(first + 1, own.stop):
                cover = cover.along(dim, 0, self.shape[dim])
            start, length = dot(cover.starts[own], row_major(self.shape[own])), prod(cover.sizes[own])
            pieces = list(runs(source.shape[theirs], start, start + length))
            offsets = itertools.accumulate((piece.numel for piece in pieces), initial=0)
            choices.append([(piece, slice(at, at + piece.numel)) for piece, at in zip(pieces, offsets)])
            lengths.append(length)
        direct = cover == box and out.is_contiguous()
        flat = out.view(lengths) if direct else out.new_empty(lengths)
        for choice in itertools.product(*choices):
            starts = tuple(start for piece, _ in choice for start in piece.starts)
            sizes = tuple(size for piece, _ in choice for size in piece.sizes)
            source.fill(Box(starts, sizes), flat[tuple(where for _, where in choice)].view(sizes))
        if not direct:
            out.copy_(flat.view(cover.sizes)[box.within(cover.starts).slices])


@lru_cache(maxsize=256)
def _groups(own: Shape, theirs: Shape) -> list[tuple[slice, slice]]:
    """Pair off the shortest stretches of two shapes that hold equally many elements."""
    groups, i, j = [], 0, 0
    while i < len(own) and j < len(theirs):
        end_i, end_j = i + 1, j + 1
        while (left := prod(own[i:end_i])) != (right := prod(theirs[j:end_j])):
            end_i, end_j = (end_i + 1, end_j) if left < right else (end_i, end_j + 1)
        groups.append((slice(i, end_i), slice(j, end_j)))
        i, j = end_i, end_j
    return [*groups, (slice(i, len(own)), slice(j, len(theirs)))]


def narrow(tensor: Lazy, dim: int, start: int, size: int) -> Lazy:
    if not 0 <= start <= start + size <= tensor.shape[dim]:
        raise ValueError(f"shape {list(tensor.shape)} has no range {start}:{start + size} in dimension {dim}")
    if size == tensor.shape[dim]:
        return tensor
    return (tensor.narrowed(dim, start, size) if size and tensor.numel else None) or Slice(tensor, dim, start, size)


def reshape(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    source = tensor.sources[0] if isinstance(tensor, Reshape) else tensor
    return source if source.shape == tuple(shape) else Reshape(source, shape)


def select(tensor: Lazy, dim: int, index: int) -> Lazy:
    return reshape(narrow(tensor, dim, index, 1), tensor.shape[:dim] + tensor.shape[dim + 1 :])


def permute(tensor: Lazy, order: Sequence[int]) -> Lazy:
    """Permutations that follow each other become one, so that a round trip through another layout costs nothing."""
    if list(order) == sorted(order):
        return tensor
    if isinstance(tensor, Permute):
        return permute(tensor.sources[0], [tensor.order[dim] for dim in order])
    if isinstance(tensor, Reshape) and isinstance(source := tensor.sources[0], Permute) and tensor.only_flattens:
        flattened = [range(theirs.start, theirs.stop) for _, theirs in tensor.groups]
        finer = [dim for own in (*order, -1) for dim in flattened[own]]
        return reshape(permute(source, finer), [tensor.shape[dim] for dim in order])
    return Permute(tensor, order)


def transpose(tensor: Lazy, first: int = -2, second: int = -1) -> Lazy:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return permute(tensor, order)


def concat(parts: Sequence[Lazy], dim: int = 0) -> Lazy:
    return parts[0] if len(parts) == 1 else Concat(parts, dim)
