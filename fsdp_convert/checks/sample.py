"""A sample of every shard file and every kind of matrix, beside the base's values for the same weights.

Either side may be rearranged on its way into the model: renamed, permuted, fused, or cut from a flat parameter. So the
base's views are applied to the *addresses* of its values, and the checkpoint's views are then undone on the result.
That shows what a sample will cost before any of the base is read.
"""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from fsdp_convert import thresholds
from fsdp_convert.errors import ConversionError
from fsdp_convert.formats.damage import Unsupported
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.tensors import views
from fsdp_convert.tensors.boxes import Box, Shape, row_major
from fsdp_convert.tensors.computed import LowRank, Materialised
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Cast, Lazy
from fsdp_convert.tensors.sampling import (
    FileQuota,
    fixed_random,
    grouped,
    spread_boxes,
    standardized,
    tensor_kind,
    varied_order,
)
from fsdp_convert.tensors.stored import Stored, leaves

_WINDOW_NUMEL = 256
_WINDOWS_PER_WEIGHT = 6
_FEWEST_MATRICES = thresholds.UNLIKE_KINDS  # for each file, however many files there are
_READS_FOR_KINDS = 256  # that covering the files leaves, so that every kind of matrix is sampled too
_SECOND_MATRICES, _SECOND_ROWS, _SECOND_OTHERS = 64, 4, 8  # of a second sample: rows in each chunk, and other files
_SHARE = 0.008  # of the base's bytes, which leaves room within 1% for its headers
_FEWEST_BYTES, _MOST_BYTES = 256 << 10, 192 << 20
_BYTES_FOR_A_REQUEST = 64 << 10  # what it is worth reading in vain to save one
_SHIFT = 48  # an address is a tensor's number in the high bits and a flat index in the low ones; zero is no address
_VIEWS = (views.Slice, views.Concat, views.Permute, views.Reshape)


class _Limits(NamedTuple):
    windows: int  # that are shared out among the files
    experts: int  # of one tensor, that get a window each
    reads: int
    gaps: tuple[int, ...]  # in elements: how far apart windows may lie and share a read, from the widest


_LOCAL = _Limits(1024, 256, 20_000, (1,))
_REMOTE = _Limits(64, 16, 512, (1 << 20, 1 << 16, 1 << 13, 1 << 10, 1))


class BaseUnreadable(ConversionError):
    """The base's values could not be read, which is no fault of the checkpoint."""


@dataclass(frozen=True, eq=False)
class Window:
    """One small box of a stored tensor."""

    name: str  # the model's name for the weight
    tensor: Stored
    box: Box
    file: Place
    trained: torch.Tensor  # float32, in the shape of the box
    base: torch.Tensor  # likewise, and NaN where the base has no such value
    distance: float  # the mean absolute difference of the two; NaN if all were pruned
    correlation: float  # NaN if the base's values are constant

    @property
    def is_unlike(self) -> bool:
        return self.correlation < thresholds.UNLIKE


class BaseSample:
    """Each draw reads at most 1% of the base, and makes few requests of a remote one. Reads raise `BaseUnreadable`.

    Only matrices are sampled. Norms and biases start out constant, and training may take them anywhere.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.architecture = skeleton, skeleton.architecture
        base = with_aliases(skeleton.from_base.tensors, skeleton.architecture.declared_ties)
        self.pairs = _pairs(skeleton, base)
        size = sum(tensor.nbytes for tensor in leaves(base.values()))
        self._is_remote = skeleton.base.folder.local is None
        self._limits = _REMOTE if self._is_remote or skeleton.checkpoint.place.local is None else _LOCAL
        self._budget = (
            min(max(_SHARE * size, _FEWEST_BYTES), _MOST_BYTES),
            (_REMOTE if self._is_remote else _LOCAL).reads,
        )
        self._bytes_left, self._reads_left = self._budget
        self._reserve = self._bytes_left / 2  # never spent on saving requests
        self.windows: list[Window] = []

    def draw(self) -> None:
        self.windows = self._choose(sum(len(source.contents.shard_files) for source in self.skeleton.sources))

    def draw_again(self, suspects: Collection[Place]) -> list[Window]:
        """Other rows, and more of them, from these files and a few others. `windows` stays as it is."""
        self._bytes_left, self._reads_left = self._budget
        found, matrices = list[Window](), 0
        for tensor in filter(self._is_even, varied_order(self.pairs)):
            shuffled = sorted(range(len(tensor.cuts)), key=lambda chunk: fixed_random(str(chunk)))
            if own := [chunk for chunk in shuffled if tensor.file(chunk) in suspects]:
                chunks = sorted(own + [chunk for chunk in shuffled if chunk not in own][:_SECOND_OTHERS])
                rows = _SECOND_ROWS * len(self.pairs[tensor])
                found += self._sample_chunks(tensor, chunks, rows, fixed_random(f"{tensor.name} again"))
                if (matrices := matrices + 1) == _SECOND_MATRICES:
                    break
        return found

    def is_in_body(self, name: str) -> bool:
        """False for heads and embeddings, which are initialised again for a new task or a new tokenizer."""
        return name not in self.architecture.embeddings and name.startswith(self.architecture.backbone or "")

    def trains_evenly(self, name: str) -> bool:
        """False also for experts. How far their rows move depends on the data, as it does for embeddings."""
        is_expert = "expert" in name or len(self.architecture.shapes[name]) == 3
        return self.is_in_body(name) and not is_expert

    def _is_even(self, tensor: Stored) -> bool:
        return any(self.trains_evenly(pair.name) for pair in self.pairs[tensor])

    def _choose(self, file_count: int) -> list[Window]:
        matrices = max(_FEWEST_MATRICES, self._limits.windows // max(file_count, _WINDOWS_PER_WEIGHT))
        even = set(filter(self._is_even, self.pairs))
        per_chunk = max(1, matrices // max(1, len(even)))  # a model with few matrices gives more rows of each
        quota, kinds, found = FileQuota(file_count, matrices), set(), list[Window]()
        for tensor in varied_order(self.pairs):
            pairs, sampled = self.pairs[tensor], []
            has_room = len(found) < max(2 * self._limits.windows, _FEWEST_MATRICES * file_count)
            if has_room and self._reads_left > _READS_FOR_KINDS and tensor in even and quota.takes(tensor):
                sampled = self._sample(tensor, max(per_chunk * len(tensor.cuts), _WINDOWS_PER_WEIGHT * len(pairs)))
            if not sampled and tensor_kind(tensor.name) not in kinds:
                experts = min(tensor.shape[0], self._limits.experts) if len(tensor.shape) == 3 else 0
                sampled = self._sample(tensor, max(experts, _WINDOWS_PER_WEIGHT * len(pairs)))
            kinds.add(tensor_kind(tensor.name))
            found += sampled
        return found

    def _sample(self, tensor: Stored, count: int) -> list[Window]:
        """At least `count` windows where they fit, spread over the chunks."""
        total = len(tensor.indices)
        taken, phase = min(count, total), fixed_random(tensor.name[::-1])  # unrelated to the order of tensors
        chosen = [(2 * step + 1) * total // (2 * taken) for step in range(taken)]
        return self._sample_chunks(tensor, chosen, -(-count // taken), phase)

    def _sample_chunks(self, tensor: Stored, chosen: list[int], each: int, phase: float) -> list[Window]:
        """The windows run along the base's rows, also if it is stored transposed."""
        addresses, chunks = Addresses(tensor, self.pairs[tensor]), tensor.boxes()

        def along_rows(chunk: Box) -> list[Box]:
            return spread_boxes(chunk, each, _WINDOW_NUMEL, phase)

        def along_columns(chunk: Box) -> list[Box]:
            return [transposed(box) for box in along_rows(transposed(chunk))]

        reads = {way: addresses.spans(addresses.read(way(chunks[0])[0]), 1) for way in (along_rows, along_columns)}
        place = min(reads, key=lambda way: len(reads[way]))
        return self.read(tensor, [(tensor.file(chunk), box) for chunk in chosen for box in place(chunks[chunk])])

    def read(self, tensor: Stored, sites: list[tuple[Place, Box]]) -> list[Window]:
        """The windows at these boxes, each given with its file. There are none if the limits do not allow them."""
        addresses = Addresses(tensor, self.pairs[tensor])
        wanted = [addresses.read(box) for _, box in sites]
        if not (spans := self._afford(addresses, wanted)):
            return []
        try:
            data = parallel_map(lambda span: span.matrix.read(span.box), spans, waits=self._is_remote)
        except ConversionError as error:
            raise BaseUnreadable(str(error)) from error
        base = values_at(torch.cat(wanted), spans, data).to(tensor.dtype).float().split([len(part) for part in wanted])
        reader = copy.copy(tensor)  # the copy takes along whatever sampling opens
        try:
            trained = parallel_map(lambda site: reader.read(site[1], torch.float32), sites, waits=not sites[0][0].local)
        except Unsupported:  # an adapter converts beside frozen weights of a class that cannot be read
            return []
        return [
            Window(addresses.name(int(own.max())), tensor, box, file, ours, theirs.view(box.sizes), *measures)
            for (file, box), own, ours, theirs, measures in zip(sites, wanted, trained, base, _measure(trained, base))
            if own.any()
        ]

    def values_in(self, weights: dict[str, Lazy], windows: list[Window], *, waits: bool) -> dict[Window, torch.Tensor]:
        """The values that a third model has at each window, flattened. `weights` go by the model's names."""

        def look_up(own: list[Window]) -> list[torch.Tensor]:
            pairs = [pair._replace(base=weights[pair.name]) for pair in self.pairs[own[0].tensor]]
            addresses = Addresses(own[0].tensor, pairs)
            wanted = torch.cat([addresses.read(window.box) for window in own])
            spans = addresses.spans(wanted, 1)
            data = [span.matrix.read(span.box, torch.float32) for span in spans]
            return list(values_at(wanted, spans, data).split([window.box.numel for window in own]))

        groups = list(grouped(windows, lambda window: window.tensor).values())
        found = parallel_map(look_up, groups, waits=waits)
        return {window: values for own, parts in zip(groups, found) for window, values in zip(own, parts)}

    def _afford(self, addresses: "Addresses", wanted: list[torch.Tensor]) -> list["Span"]:
        """The fewest reads that stay within the limits, which are charged for them."""
        allowed = min((self._bytes_left - self._reserve) / 2, _BYTES_FOR_A_REQUEST * len(wanted))
        for gap in self._limits.gaps:
            spans = addresses.spans(torch.cat(wanted), gap)
            size = sum(span.nbytes for span in spans)
            if size <= (allowed if gap > 1 else self._bytes_left) and len(spans) <= self._reads_left:
                self._bytes_left, self._reads_left = self._bytes_left - size, self._reads_left - len(spans)
                return spans
        return []


def transposed(box: Box) -> Box:
    return Box(*((*side[:-2], *side[:-3:-1]) for side in box))


def _pairs(skeleton: Skeleton, base: dict[str, Lazy]) -> dict[Stored, list["Pair"]]:
    """The matrices that each stored tensor is a part of, as far as the base has them in the same shape."""
    own = set(leaves(tensor for source in skeleton.sources for tensor in source.tensors.values())) if base else set()
    pairs: dict[Stored, list[Pair]] = {}
    seen = set()
    for name, tensor in skeleton.trained.weights.items():
        start = base.get(name)
        if tensor in seen or not start or start.shape != tensor.shape or start.dtype not in FLOATS:
            continue
        seen.add(tensor)
        if sum(size > 1 for size in tensor.shape) > 1 and tensor.numel and name in skeleton.architecture.parameters:
            for stored in leaves([tensor]):
                if stored in own and stored.dtype in FLOATS:
                    pairs.setdefault(stored, []).append(Pair(name, tensor, start))
    return pairs


def _measure(trained: Sequence[torch.Tensor], base: Sequence[torch.Tensor]) -> Iterator[tuple[float, float]]:
    """Each window's distance and correlation. Values that were pruned to zero are left out of both."""
    ours, theirs = (pad_sequence([part.flatten() for part in side], True, math.nan) for side in (trained, base))
    is_constant = ~standardized(theirs).any(dim=1)
    is_absent = (ours == 0) | theirs.isnan()
    ours, theirs = ours.masked_fill(is_absent, math.nan), theirs.masked_fill(is_absent, math.nan)
    correlations = (standardized(ours) * standardized(theirs)).sum(dim=1).masked_fill(is_constant, math.nan)
    return zip((ours - theirs).abs().nanmean(dim=1).tolist(), correlations.tolist())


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
    elif not isinstance(view, Materialised | LowRank):  # casts and averages leave each element in its place
        for source in (source for source in view.sources if source.shape == view.shape):
            yield from _undo(source, values, stored)
