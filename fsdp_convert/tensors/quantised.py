"""Quantised forms, and the lazy tensors that turn a weight into its codes and scales, and back."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import torch

from fsdp_convert.errors import VerificationError
from fsdp_convert.tensors.boxes import Box, Shape, blocks
from fsdp_convert.tensors.dtypes import FLOATS, HALVES, empty
from fsdp_convert.tensors.lazy import Caching, Lazy
from fsdp_convert.tensors.rounding import Noise, grid_steps, round_to_grid

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a 4-bit code's lower three bits; the fourth is the sign
_EXPONENT_BIAS = 127
_CACHED_NUMEL = 1 << 18  # values that are encoded at once, so that the intermediate results stay in the CPU's cache
_USUAL_BLOCK = 128  # rows
_MOST_KEPT = 1 << 20  # blocks of one weight, for their maxima to be cached
_BFLOAT16_ERROR = 2**-8  # relative, of one rounding


@dataclass(frozen=True)
class Form(ABC):
    """A weight's value is that of its code, times the scale of its block. The last blocks may be partial."""

    block: Shape

    name: ClassVar[str]
    per_byte: ClassVar[int] = 1  # codes are packed along the last dimension

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """The codes' values in float32, before scaling."""


@dataclass(frozen=True)
class SmallFloat(Form):
    """A form whose codes are floats of a few bits. It needs no calibration, so it can be written too."""

    dtype: torch.dtype  # of the stored codes
    scale_dtype: torch.dtype = torch.float32  # scales that are plain bytes are biased exponents of two (E8M0)
    wants_powers_of_two: bool = False  # even as float32, since the kernels read only the exponent

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float, float]:
        """The codes' `eps`, `tiny` and `max`, as `torch.finfo` means them."""

    @abstractmethod
    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest codes to float32 values that are within the limits."""

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        steps = grid_steps(values, *self.limits[:2])
        return (values / steps).round_().mul_(steps)

    def stochastic(self, values: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        eps, tiny, largest = self.limits
        return round_to_grid(values, noise, eps, tiny).clamp_(-largest, largest)

    def unscaled(self, weights: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        """Some tools give a block of zeros the scale zero."""
        largest = self.limits[2]
        values = torch.div(weights, factors.masked_fill(factors == 0, 1), out=empty(weights.shape, torch.float32))
        return values.clamp_(-largest, largest)

    def scales_for(self, maxima: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        """The scales, as stored, of blocks with these largest magnitudes.

        A new scale moves every value of its block off the grid, so an earlier one is kept while the block's largest
        value is still nearest to the largest code.
        """
        eps, tiny, largest = self.limits
        is_float = self.scale_dtype in FLOATS
        factors = (maxima / largest).clamp_(min=torch.finfo(self.scale_dtype if is_float else torch.float32).tiny)
        if self.wants_powers_of_two or not is_float:
            factors = factors.log2_().ceil_().exp2_()
        if earlier is not None:
            top = largest + grid_steps(torch.tensor([largest], device="cpu"), eps, tiny) / 2
            factors = torch.where(maxima <= top * (kept := _factors(earlier)), kept, factors)
        if self.scale_dtype == torch.uint8:
            factors = factors.log2_().round_().add_(_EXPONENT_BIAS)
        return factors.to(self.scale_dtype)


class Fp8(SmallFloat):
    """FSDP needs one dtype, so e4m3 codes may be stored as wider floats."""

    name = "fp8"

    @property
    def limits(self) -> tuple[float, float, float]:
        limits = torch.finfo(torch.float8_e4m3fn if self.dtype in FLOATS else self.dtype)
        return limits.eps, limits.tiny, limits.max

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """torch's cast from e4m3 is slow, so the bits move to their places in a float16, whose bias is 8 more."""
        if self.dtype != torch.float8_e4m3fn:
            return codes.float()
        bits = empty(codes.shape, torch.int16).copy_(codes.view(torch.int8)).mul_(1 << 7).bitwise_and_(~(1 << 14))
        values = empty(codes.shape, torch.float32).copy_(bits.view(torch.float16)).mul_(1 << 8)
        has_nan = any(abs(float(end)) > self.limits[2] for end in torch.aminmax(values))
        return codes.float() if has_nan else values

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return (self.nearest(values) if self.dtype in FLOATS else values).to(self.dtype)


class Fp4(SmallFloat):
    """The e2m1 floats of MXFP4, two to a byte, low half first."""

    name, per_byte = "mxfp4", 2
    limits = (0.5, 1.0, _E2M1[-1])

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
        return _look_up(torch.cartesian_prod(values, values).flip(1).contiguous(), codes)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        sizes = self.nearest(values).abs_()
        ranks = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4)  # the three slopes of `_E2M1`
        codes = ranks.to(torch.uint8) | (values.signbit().to(torch.uint8) << 3)
        return (codes[..., ::2] | (codes[..., 1::2] << 4)).view(self.dtype)


@dataclass(frozen=True)
class QuantMap(Form):
    """bitsandbytes' codes of a byte each, which are positions in a stored list of values. They are only read."""

    values: Lazy

    name = "bitsandbytes"

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return _look_up(self.values.read(dtype=torch.float32), codes)


class Nf4(QuantMap):
    """bitsandbytes' nf4 and fp4, two to a byte, high half first."""

    per_byte = 2

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        values = self.values.read(dtype=torch.float32)
        return _look_up(torch.cartesian_prod(values, values), codes)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """`table` holds one float32 for each byte, or a pair of them."""
    entries = table.view(torch.int64).flatten() if table.ndim == 2 else table
    positions = empty((codes.numel(),), torch.int32).copy_(codes.view(torch.uint8).flatten())
    found = torch.index_select(entries, 0, positions, out=empty(positions.shape, entries.dtype))
    return found.view(torch.float32).view(*codes.shape[:-1], -1)


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // length) for size, length in zip(shape, block))


def _covering(box: Box, block: Shape) -> Box:
    """The blocks that a box touches, by their numbers."""
    firsts = tuple(start // length for start, length in zip(box.starts, block))
    ends = block_counts(tuple(span.stop for span in box.slices), block)
    return Box(firsts, tuple(end - first for first, end in zip(firsts, ends)))


def _covered(numbers: Box, block: Shape, shape: Shape) -> Box:
    """The elements that these blocks hold."""
    starts, sizes = (tuple(count * length for count, length in zip(side, block)) for side in numbers)
    return Box(starts, sizes).overlap(Box.whole(shape))


def _factors(scales: torch.Tensor) -> torch.Tensor:
    return (scales.float() - _EXPONENT_BIAS).exp2_() if scales.dtype == torch.uint8 else scales.float()


def _spread(scales: torch.Tensor, block: Shape, box: Box) -> torch.Tensor:
    """The scales of the blocks that a box touches, as factors that broadcast to it."""
    factors = _factors(scales)
    for dim, length in reversed(list(enumerate(block))):
        if length > 1 and factors.shape[dim] > 1:
            sizes = (*factors.shape[: dim + 1], length, *factors.shape[dim + 1 :])
            repeated = empty(sizes, torch.float32).copy_(factors.unsqueeze(dim + 1)).flatten(dim, dim + 1)
            factors = repeated.narrow(dim, box.starts[dim] % length, box.sizes[dim])
    return factors


class Dequantised(Lazy):
    """The product of codes and scales is made in float32, and rounded once, to the dtype in which it is read.

    `codes` are bytes, or one float for each value. bitsandbytes adds an `offset` to the scales that it quantises.
    """

    def __init__(
        self, form: Form, codes: Lazy, scales: Lazy, shape: Shape, dtype: torch.dtype, offset: float = 0.0
    ) -> None:
        packed = block_counts(shape, (*(1 for _ in shape[1:]), form.per_byte))
        if scales.shape != block_counts(shape, form.block) or codes.shape != packed:
            raise ValueError(f"{list(codes.shape)} does not fit its {list(scales.shape)} scales")
        self.sources, self.form, self.shape, self.dtype, self.offset = (codes, scales), form, shape, dtype, offset

    @property
    def scales(self) -> Lazy:
        return self.sources[1]

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[0].cuts

    def _parts(self, box: Box) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes' values, and their factors."""
        (codes, scales), form = self.sources, self.form
        values = form.decode(codes.read(_covering(box, (*(1 for _ in self.shape[1:]), form.per_byte))))
        factors = _spread(scales.read(_covering(box, form.block)), form.block, box)
        return values.narrow(-1, box.starts[-1] % form.per_byte, box.sizes[-1]), factors

    def fill(self, box: Box, out: torch.Tensor) -> None:
        values, factors = self._parts(box)
        if out.dtype == torch.float32 and out.is_cpu and not self.offset:
            torch.mul(values, factors, out=out)
        else:
            values.mul_(factors)
            out.copy_(values.add_(self.offset) if self.offset else values)

    def is_rounding_of(self, exact: torch.Tensor, box: Box, noise: Noise) -> bool:
        """Whether the codes are those of these float32 weights, rounded to nearest or with this noise.

        A tolerance of one step would pass the base for its fine-tune, since few updates are as large as that.
        """
        if not isinstance(form := self.form, SmallFloat):
            return False
        found, factors = self._parts(box)
        values = form.unscaled(exact, factors)
        # Other tools round the weights, and the quotient, to bfloat16 first. A merge's last bits depend on the machine.
        coarse, fine = 4 * _BFLOAT16_ERROR * values.abs(), 1e-5 * (values.abs() + form.limits[2] / 16)
        is_right = (form.nearest(values - coarse) <= found) & (found <= form.nearest(values + coarse))
        if not is_right.all():
            low, high = (form.stochastic(values + slack, noise.uniform(box)) for slack in (-fine, fine))
            is_right |= (low <= found) & (found <= high)
        # The MX standard lets the largest values of a block saturate, by up to a third.
        return bool((is_right & (exact.abs() <= 1.34 * form.limits[2] * factors)).all())


class Bytes(Lazy):
    """The bytes of a flat tensor. FSDP needs one dtype, so bitsandbytes can label its codes as floats."""

    def __init__(self, source: Lazy) -> None:
        self.sources, self.shape, self.dtype = (source,), (source.nbytes,), torch.uint8

    def fill(self, box: Box, out: torch.Tensor) -> None:
        width = self.sources[0].dtype.itemsize
        data = self.sources[0].read(_covering(box, (width,))).view(torch.uint8)
        out.copy_(data.narrow(0, box.starts[0] % width, box.sizes[0]))


def _band_height(wanted: int, block: int) -> int:
    """About `wanted` rows that are whole blocks, or else an even share of one tall block."""
    if block <= max(wanted, _USUAL_BLOCK):
        return max(1, wanted // block) * block
    return next(height for height in range(wanted, 0, -1) if block % height == 0)


class Scales(Caching):
    """The scales of a weight. `earlier` are those that it had before training.

    The weight is always read in the same bands of whole rows, since a merge's last bit depends on the box. The bands
    that `Codes` has read are not read again, since their maxima are cached.
    """

    def __init__(self, name: str, weight: Lazy, form: SmallFloat, earlier: Lazy | None = None) -> None:
        super().__init__()
        self.name, self.form, self.sources = name, form, (weight, earlier) if earlier else (weight,)
        self.shape, self.dtype = block_counts(weight.shape, form.block), form.scale_dtype
        *leading, rows, columns = weight.shape
        height = _band_height(max(1, weight.block_numel // columns), form.block[-2])
        self.band = (*(1 for _ in leading), min(rows, height), columns)

    @property
    def block_numel(self) -> int:
        return 16 * prod(block_counts(self.band, self.form.block))

    def bands(self, box: Box) -> Iterator[Box]:
        """Those that a box of the weight touches."""
        for numbers in itertools.product(*(range(span.start, span.stop) for span in _covering(box, self.band).slices)):
            yield _covered(Box(numbers, (1,) * len(numbers)), self.band, self.sources[0].shape)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self._choose(box, self._maxima_of))

    def of_band(self, band: Box, weights: torch.Tensor) -> torch.Tensor:
        """The scales that a band touches, given its values."""
        own = self._measure(band, weights)
        return self._choose(
            _covering(band, self.form.block), lambda each: own if each == band else self._maxima_of(each)
        )

    def _choose(self, box: Box, maxima_of: Callable[[Box], torch.Tensor]) -> torch.Tensor:
        """A block can span several bands, as it does where a weight has only one scale."""
        weight, *earlier = self.sources
        maxima = torch.zeros(box.sizes, dtype=torch.float32, device="cpu")
        for band in self.bands(_covered(box, self.form.block, weight.shape)):
            touched = _covering(band, self.form.block)
            shared = touched.overlap(box)
            maxima[shared.within(box.starts).slices].clamp_(min=maxima_of(band)[shared.within(touched.starts).slices])
        return self.form.scales_for(maxima, earlier[0].read(box) if earlier else None)

    def _maxima_of(self, band: Box) -> torch.Tensor:
        if self.numel > _MOST_KEPT:
            return self._measure(band, self.sources[0].read(band, torch.float32))
        with self._lock:  # or else every thread would read the same band
            known = self._cache.get(band)
            return self._measure(band, self.sources[0].read(band, torch.float32)) if known is None else known

    def _measure(self, band: Box, weights: torch.Tensor) -> torch.Tensor:
        maxima = torch.abs(weights, out=empty(band.sizes, torch.float32))
        for dim, length in enumerate(map(min, self.form.block, band.sizes)):
            if length > 1:
                if lacking := -band.sizes[dim] % length:
                    maxima = torch.cat([maxima, torch.zeros_like(maxima.narrow(dim, 0, lacking))], dim)
                maxima = maxima.unflatten(dim, (-1, length)).amax(dim + 1)
        if not maxima.max().isfinite():
            self.release_all()  # a failed checksum is the better explanation
            raise VerificationError(
                f"{self.name} holds NaN or infinite values in the checkpoint itself: training had diverged before it "
                "was saved. Convert an earlier step."
            )
        if self.numel <= _MOST_KEPT:
            self._cache[band] = maxima
        return maxima


class Codes(Lazy):
    """The codes of the weight that these scales are for."""

    def __init__(self, scales: Scales, *, is_stochastic: bool) -> None:
        self.scales, self.sources, self.dtype = scales, (scales,), scales.form.dtype
        self.noise = Noise(scales.name, scales.sources[0].shape) if is_stochastic else None
        self._packing = (*(1 for _ in scales.band[1:]), scales.form.per_byte)
        self.shape = block_counts(scales.sources[0].shape, self._packing)

    @property
    def block_numel(self) -> int:
        return prod(self.scales.band) // self.scales.form.per_byte

    def fill(self, box: Box, out: torch.Tensor) -> None:
        weight, block = self.scales.sources[0], self.scales.form.block
        wanted = _covered(box, self._packing, weight.shape)
        for band in self.scales.bands(wanted):
            weights = weight.read(band, torch.float32)
            scales, first = self.scales.of_band(band, weights), _covering(band, block).starts
            shared = band.overlap(wanted)
            for piece in blocks(shared.sizes, max(_CACHED_NUMEL, shared.sizes[-1])):
                part = Box(tuple(map(sum, zip(shared.starts, piece.starts))), piece.sizes)
                factors = _spread(scales[_covering(part, block).within(first).slices], block, part)
                codes = self._encode(weights[part.within(band.starts).slices], factors, part)
                out[_covering(part, self._packing).within(box.starts).slices] = codes

    def _encode(self, weights: torch.Tensor, factors: torch.Tensor, box: Box) -> torch.Tensor:
        form = self.scales.form
        values = form.unscaled(weights, factors)
        if self.noise is None:
            return form.encode(values)
        # A weight that was dequantised to 16 bits lies just beside its code. If training left it there, it stays.
        nearest = form.nearest(values)
        decoded = nearest * factors
        stays = decoded == weights
        for dtype in HALVES:
            stays |= decoded.to(dtype).float() == weights
        return form.encode(torch.where(stays, nearest, form.stochastic(values, self.noise.uniform(box))))
