"""Finding, for any box of a stored tensor, the base's values for the same weights.

Either side may be rearranged on its way into the model: renamed, permuted, fused, or cut from a flat parameter. So the
base's views are applied to the *addresses* of its values, and the checkpoint's views are then undone on the result.
That shows what a sample will cost before any of the base is read.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from fsdp_convert.tensors import views
from fsdp_convert.tensors.boxes import Box, Shape, row_major
from fsdp_convert.tensors.computed import LowRank, Opaque
from fsdp_convert.tensors.lazy import Cast, Lazy

_SHIFT = 48  # an address is a tensor's number in the high bits and a flat index in the low ones; zero is no address
_VIEWS = (views.Slice, views.Concat, views.Permute, views.Reshape)


class Pair(NamedTuple):
    """One weight of the model, as the checkpoint and the base hold it."""

    name: str
    trained: Lazy
    base: Lazy


class Span(NamedTuple):
    """One read of the base: a box of one of its tensors, taken as a matrix."""

    matrix: Lazy
    box: Box
    address: int  # of the box's first element

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.matrix.dtype.itemsize


class _Numbered(Lazy):
    """Each element's address, or zeros if `first` is zero."""

    def __init__(self, shape: Shape, first: int) -> None:
        self.shape, self.dtype, self.first = shape, torch.int64, first

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.fill_(self.first)
        for dim, stride in enumerate(row_major(self.shape) if self.first else ()):
            steps = torch.arange(box.starts[dim], box.starts[dim] + box.sizes[dim], device="cpu") * stride
            out += steps.view(-1, *[1] * (len(self.shape) - dim - 1))


class Addresses:
    """The base's addresses in the shape of one stored tensor, which is a part or the whole of each of `pairs`."""

    def __init__(self, stored: Lazy, pairs: Sequence[Pair]) -> None:
        self._targets: list[tuple[str, Lazy]] = []
        self._parts = [
            part for pair in pairs for part in _undo(pair.trained, self._numbered(pair.name, pair.base), stored)
        ]

    def _numbered(self, name: str, tensor: Lazy) -> Lazy:
        if isinstance(tensor, Cast):
            return self._numbered(name, tensor.sources[0])
        if not isinstance(tensor, _VIEWS):
            self._targets.append((name, tensor))
            return _Numbered(tensor.shape, len(self._targets) << _SHIFT)
        view = copy.copy(tensor)
        view.sources, view.dtype = tuple(self._numbered(name, source) for source in tensor.sources), torch.int64
        return view

    def read(self, box: Box) -> torch.Tensor:
        """The flattened addresses for a box of the stored tensor."""
        nothing = torch.zeros(box.numel, dtype=torch.int64, device="cpu")
        return reduce(torch.maximum, (part.read(box).flatten() for part in self._parts), nothing)

    def name(self, address: int) -> str:
        """The model's name for the weight that an address belongs to."""
        return self._targets[(address >> _SHIFT) - 1][0]

    def spans(self, addresses: torch.Tensor, gap: int) -> list[Span]:
        """The reads that cover these addresses, in order. Addresses at most `gap` apart share a read."""
        ordered = addresses[addresses > 0].unique()
        ends = (ordered.diff() > gap).nonzero().flatten()
        firsts, lasts = torch.cat([ordered[:1], ordered[ends + 1]]), torch.cat([ordered[ends], ordered[-1:]])
        return [self._span(first, last) for first, last in zip(firsts.tolist(), lasts.tolist())]

    def _span(self, first: int, last: int) -> Span:
        origin, tensor = first >> _SHIFT << _SHIFT, self._targets[(first >> _SHIFT) - 1][1]
        width = tensor.shape[-1]
        (top, left), (bottom, right) = divmod(first - origin, width), divmod(last - origin, width)
        box = Box((top, left), (1, right - left + 1)) if top == bottom else Box((top, 0), (bottom - top + 1, width))
        matrix = views.reshape(tensor, (tensor.numel // width, width))
        return Span(matrix, box, origin + top * width + box.starts[1])


def values_at(addresses: torch.Tensor, spans: list[Span], data: list[torch.Tensor]) -> torch.Tensor:
    """The base's value at each address, given what was read for each span. NaN where there is no address."""
    starts = torch.tensor([span.address for span in spans], device="cpu")
    offsets = torch.tensor([0, *(span.box.numel for span in spans)], device="cpu").cumsum(0)
    which = torch.searchsorted(starts, addresses, right=True) - 1
    positions = (offsets[which] + addresses - starts[which]).masked_fill(addresses == 0, 0)
    return torch.cat([part.flatten() for part in data])[positions].float().masked_fill(addresses == 0, torch.nan)


def _undo(view: Lazy, values: Lazy, stored: Lazy) -> Iterator[Lazy]:
    """Carry `values`, which have the shape of `view`, back to the shape of the stored tensor beneath it."""
    if view is stored:
        yield values
    elif isinstance(view, views.Slice):
        source, dim = view.sources[0], view.dim
        margins = (view.start, source.shape[dim] - view.start - view.shape[dim])
        before, after = (_Numbered(Box.whole(source.shape).along(dim, 0, size).sizes, 0) for size in margins)
        yield from _undo(source, views.concat([before, values, after], dim), stored)
    elif isinstance(view, views.Concat):
        for source, start in zip(view.sources, view.edges):
            yield from _undo(source, views.narrow(values, view.dim, start, source.shape[view.dim]), stored)
    elif isinstance(view, views.Permute):
        yield from _undo(view.sources[0], views.permute(values, view.inverse), stored)
    elif isinstance(view, views.Reshape):
        yield from _undo(view.sources[0], views.reshape(values, view.sources[0].shape), stored)
    elif not isinstance(view, Opaque | LowRank):  # casts and averages leave each element in its place
        for source in (source for source in view.sources if source.shape == view.shape):
            yield from _undo(source, values, stored)
