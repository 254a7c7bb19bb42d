"""A sample of every shard file and every kind of tensor, scored against the base's same rows.

The score is the agreement of signs about each window's median. Unlike a cosine, it ignores outliers, it adds up over
windows of any scale, and its noise is known. Values at which the base is constant, such as zeros, do not count.
"""

import copy
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fsdp_convert.checkpoint.formats.damage import Unsupported
from fsdp_convert.errors import ConversionError
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.stored import Stored
from fsdp_convert.verification.evidence.addresses import Addresses, Pair, Span, values_at
from fsdp_convert.verification.evidence.windows import Coverage, grouped, kind_of, varied_order, windows

_WINDOWS = 6  # for each weight
_SHARE = 0.008  # of the base's bytes, which leaves room within 1% for its headers
_FEWEST_BYTES, _MOST_BYTES = 256 << 10, 192 << 20
_BYTES_FOR_A_REQUEST = 64 << 10  # what it is worth reading in vain to save one


class _Limits(NamedTuple):
    tensors: int  # that are sampled even when their kind and their files have been
    reads_for_files: int
    reads: int
    gaps: tuple[int, ...]  # in elements: how far apart windows may lie and share a read, from the widest


_LOCAL = _Limits(40, 16_384, 20_000, (1,))
_REMOTE = _Limits(0, 128, 512, (1 << 20, 1 << 16, 1 << 13, 1 << 10, 1))


class BaseUnreadable(ConversionError):
    """The base's values could not be read, which is no fault of the checkpoint."""


@dataclass(frozen=True)
class Score:
    """Of `count` values, how many more have the base's sign than the opposite one."""

    surplus: float
    count: float

    @classmethod
    def total(cls, scores: Iterable["Score"]) -> "Score":
        listed = list(scores)
        return cls(sum(score.surplus for score in listed), sum(score.count for score in listed))

    @property
    def likeness(self) -> float:
        """1 for equal values and 0 for unrelated ones. A cosine of 0.9 gives about 0.7."""
        return self.surplus / max(self.count, 1)

    def sigmas_above(self, likeness: float) -> float:
        return (self.likeness - likeness) * math.sqrt(self.count)


@dataclass(frozen=True)
class Window:
    name: str  # the model's name for the weight
    tensor: Stored
    file: Place
    score: Score
    rival: Place  # the file whose chunk of this tensor should hold the base's rows that this window is most like
    rival_score: Score
    usual: float  # the likeness of this tensor's better windows
    spread: float  # the mean distance of the values from their median
    base_spread: float

    @property
    def is_in_place(self) -> bool:
        return self.score.sigmas_above(0) >= 4 and self.score.likeness >= 0.6 * max(
            self.usual, self.rival_score.likeness
        )


class _Site(NamedTuple):
    chunk: int
    box: Box
    position: object  # equal for the windows that would change places if their chunks did


class Sampler:
    """Reads at most 1% of the base, and for a remote base makes few requests."""

    def __init__(self, base_bytes: int, *, is_remote: bool) -> None:
        self._bytes_left = min(max(_SHARE * base_bytes, _FEWEST_BYTES), _MOST_BYTES)
        self._reserve = self._bytes_left / 2  # never spent on saving requests
        self._reads, self._is_remote, self._limits = 0, is_remote, _REMOTE if is_remote else _LOCAL

    def sample(self, pairs: dict[Stored, list[Pair]], file_count: int) -> list[Window]:
        """`pairs` gives the weights that each stored tensor is a part of."""
        coverage, kinds, found = Coverage(file_count), set(), list[Window]()
        for number, tensor in enumerate(varied_order(tensor for tensor in pairs if tensor.dtype in FLOATS)):
            sampled = None
            if self._reads < self._limits.reads_for_files and coverage.is_wanted(tensor):
                sampled = self._sample(tensor, pairs[tensor], every_chunk=True)
            if sampled is None and (number < self._limits.tensors or kind_of(tensor.name) not in kinds):
                sampled = self._sample(tensor, pairs[tensor], every_chunk=False)
            kinds.add(kind_of(tensor.name))
            coverage.cleared.update(window.file for window in sampled or () if window.is_in_place)
            found += sampled or ()
        return found

    def _sample(self, tensor: Stored, pairs: list[Pair], *, every_chunk: bool) -> list[Window] | None:
        """None if the limits do not allow it."""
        addresses = Addresses(tensor, pairs)
        sites = _sites(tensor, addresses, _WINDOWS * len(pairs), every_chunk)
        wanted = [addresses.read(site.box) for site in sites]
        if not (spans := self._afford(addresses, wanted)):
            return None
        base = values_at(torch.cat(wanted), spans, self._read(spans)).split([len(part) for part in wanted])
        reader = copy.copy(tensor)  # the copy takes along whatever sampling opens
        try:
            with ThreadPoolExecutor(16) as pool:  # in a bucket, each window takes up to three requests in turn
                each = map if tensor.file(0).local else pool.map
                trained = list(each(lambda site: reader.read(site.box, torch.float32).flatten(), sites))
        except Unsupported:  # an adapter converts beside frozen weights of a class that cannot be read
            return []
        return _scored(tensor, sites, [addresses.name(int(part.max())) for part in wanted], trained, list(base))

    def _afford(self, addresses: Addresses, wanted: list[torch.Tensor]) -> list[Span]:
        """The fewest reads that stay within the limits, which are charged for them."""
        allowed = min((self._bytes_left - self._reserve) / 2, _BYTES_FOR_A_REQUEST * len(wanted))
        for gap in self._limits.gaps:
            spans = addresses.spans(torch.cat(wanted), gap)
            size = sum(span.nbytes for span in spans)
            if size <= (allowed if gap > 1 else self._bytes_left) and self._reads + len(spans) <= self._limits.reads:
                self._bytes_left, self._reads = self._bytes_left - size, self._reads + len(spans)
                return spans
        return []

    def _read(self, spans: list[Span]) -> list[torch.Tensor]:
        try:
            with ThreadPoolExecutor(8) as pool:
                return list((pool.map if self._is_remote else map)(lambda span: span.matrix.read(span.box), spans))
        except ConversionError as error:
            raise BaseUnreadable(str(error)) from error


def _sites(tensor: Stored, addresses: Addresses, count: int, every_chunk: bool) -> list[_Site]:
    """At least `count` windows where they fit. They run along the base's rows, also if it is stored transposed."""
    chunks = tensor.boxes()
    by_columns = min(
        (False, True),
        key=lambda turn: len(addresses.spans(addresses.read(next(windows(chunks[0], 1, by_columns=turn))), 1)),
    )
    taken = len(chunks) if every_chunk else min(count, len(chunks))
    return [
        _Site(chunk, box, (chunks[chunk].sizes, number))
        for chunk in ((2 * step + 1) * len(chunks) // (2 * taken) for step in range(taken))
        for number, box in enumerate(windows(chunks[chunk], -(-count // taken), by_columns=by_columns))
    ]


def _signs(values: torch.Tensor) -> tuple[torch.Tensor, list[float]]:
    """For each row, the signs about its median, and its mean distance from that. NaN counts for nothing."""
    centred = values - values.nanmedian(dim=1, keepdim=True).values
    return centred.nan_to_num().sign(), centred.abs().nanmean(dim=1).tolist()


def _scored(
    tensor: Stored, sites: list[_Site], names: list[str], trained: list[torch.Tensor], base: list[torch.Tensor]
) -> list[Window]:
    """Score each window against its own rows of the base, and against those at its position in the other chunks."""
    scored = []
    for group in grouped(range(len(sites)), lambda index: sites[index].position).values():
        ours, spreads = _signs(torch.stack([trained[index] for index in group]))
        theirs, base_spreads = _signs(torch.stack([base[index] for index in group]))
        counts, own = theirs.abs().sum(dim=1).tolist(), (ours * theirs).sum(dim=1).tolist()
        best = [pair for rows in ours.split(256) for pair in zip(*(t.tolist() for t in (rows @ theirs.T).max(dim=1)))]
        for at, (surplus, rival) in enumerate(best):
            if counts[at]:
                scores = Score(own[at], counts[at]), Score(surplus, counts[rival])
                scored.append((group[at], group[rival], *scores, spreads[at], base_spreads[at]))
    ranked = sorted(score.likeness for _, _, score, *_ in scored)
    usual = ranked[3 * len(ranked) // 4] if ranked else 0.0
    files = [tensor.file(site.chunk) for site in sites]
    return [
        Window(names[index], tensor, files[index], score, files[rival], rival_score, usual, spread, base_spread)
        for index, rival, score, rival_score, spread, base_spread in scored
    ]
