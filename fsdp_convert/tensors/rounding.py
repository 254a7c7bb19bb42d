"""Stochastic rounding, with noise that depends only on a tensor's name and an element's index.

A base's weights lie on their format's grid, so rounding to the nearest value undoes every update under half a step.
Rounding up with a probability equal to the fraction keeps the update on average.
"""

from functools import cache
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fsdp_convert.tensors.boxes import Box, Shape, row_major
from fsdp_convert.tensors.dtypes import empty
from fsdp_convert.tensors.lazy import Cast, Lazy

_BITS = 16  # of noise, which is as many as float32 has beyond bfloat16
_PERIOD = 1 << _BITS
_FLOAT16_BITS = 13  # that float32 has beyond float16; with finer noise, a sum could round up to the next step
_EXPONENT_MASK = 0x7F800000  # of a float32


def _hashed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64. A library's generator would not do, since its stream may change between releases."""
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


@cache
def _integers() -> NDArray[np.int32]:
    """Every 16-bit number in a shuffled order, twice over, so that a run of them may start anywhere."""
    return np.tile(np.argsort(_hashed(np.arange(_PERIOD, dtype=np.uint64))).astype(np.int32), 2)


@cache
def _fractions(bits: int) -> NDArray[np.float32]:
    return ((_integers() >> (_BITS - bits)) / (1 << bits)).astype(np.float32)


class Noise(NamedTuple):
    """The noise of one tensor. Any box of it can be read, and overlapping boxes agree.

    Hashing each element would cost more than a merge, so each row is hashed to a start in one shuffled table.
    """

    name: str
    shape: Shape

    def uniform(self, box: Box, bits: int = _BITS) -> torch.Tensor:
        """float32 values from 0 up to, but not including, 1."""
        return self._runs(_fractions(bits), box)

    def integers(self, box: Box) -> torch.Tensor:
        """The same noise as 16-bit numbers, in int32."""
        return self._runs(_integers(), box)

    def _runs(self, table: NDArray[Any], box: Box) -> torch.Tensor:
        *leading, columns = box.slices or (slice(0, 1),)
        rows = np.array([crc32(self.name.encode(errors="replace")) << 32], dtype=np.uint64)
        for span, stride in zip(leading, row_major(self.shape[:-1])):
            rows = np.add.outer(rows, np.arange(span.start * stride, span.stop * stride, stride, dtype=np.uint64))
        starts = (_hashed(rows.ravel()) + np.uint64(columns.start)) % np.uint64(_PERIOD)
        width = columns.stop - columns.start
        if width > _PERIOD:
            table = np.resize(table, _PERIOD + width)
        return torch.from_numpy(sliding_window_view(table, width)[starts]).view(box.sizes)


def grid_steps(values: torch.Tensor, eps: float, tiny: float) -> torch.Tensor:
    """The distance between the two neighbours of each float32 value, in a format with this `eps` and `tiny`."""
    powers = empty(values.shape, torch.int32)
    torch.bitwise_and(values.view(torch.int32), _EXPONENT_MASK, out=powers)
    return powers.view(torch.float32).clamp_(min=tiny).mul_(eps)


def round_to_grid(values: torch.Tensor, noise: torch.Tensor, eps: float, tiny: float) -> torch.Tensor:
    """Each finite float32 value as one of its two neighbours, with no upper limit. The result overwrites `noise`."""
    steps = grid_steps(values, eps, tiny)
    return noise.addcdiv_(values, steps).floor_().mul_(steps)


class Rounded(Cast):
    """A stochastic cast to bfloat16 or float16. `source` is the part that starts at `origin` of the noise's tensor."""

    def __init__(self, source: Lazy, dtype: torch.dtype, noise: Noise, origin: Shape | None = None) -> None:
        super().__init__(source, dtype)
        self.noise, self.origin = noise, origin or (0,) * len(source.shape)

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        part = self.sources[0].narrowed(dim, start, size)
        origin = tuple(at + start if own == dim else at for own, at in enumerate(self.origin))
        return part and Rounded(part, self.dtype, self.noise, origin)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        values, largest = self.sources[0].read(box, torch.float32), torch.finfo(self.dtype).max
        place = Box(tuple(at + start for at, start in zip(self.origin, box.starts)), box.sizes)
        if all(abs(float(end)) <= largest for end in torch.aminmax(values)):
            rounded = self._round(values, place)
        else:  # NaN and the values beyond the last step are cast as usual, so that the writer's checks see them
            rounded = torch.where(values.abs() <= largest, self._round(values.clone(), place), values).to(self.dtype)
        out.copy_(rounded)

    def _round(self, values: torch.Tensor, place: Box) -> torch.Tensor:
        """The rounded values, still in float32. `values` may be overwritten."""
        if self.dtype == torch.bfloat16:  # it is the upper half of a float32, which allows a much faster way
            values.view(torch.int32).add_(self.noise.integers(place)).bitwise_and_(-_PERIOD)
            return values
        limits = torch.finfo(self.dtype)
        return round_to_grid(values, self.noise.uniform(place, _FLOAT16_BITS), limits.eps, limits.tiny)
