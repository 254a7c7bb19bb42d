"""Lazy tensors that turn quantised codes back into weights."""

from collections.abc import Sequence

import torch

from fsdp_convert.tensors.boxes import Box, Shape
from fsdp_convert.tensors.lazy import Lazy

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a 4-bit code's lower three bits; the fourth is the sign
_EXPONENT_BIAS = 127


class Fp4(Lazy):
    """The values of 4-bit floats that are packed two to a byte along the last dimension, low half first."""

    def __init__(self, packed: Lazy) -> None:
        self.sources, self.shape, self.dtype = (packed,), (*packed.shape[:-1], 2 * packed.shape[-1]), torch.float32

    def fill(self, box: Box, out: torch.Tensor) -> None:
        first, skipped = divmod(box.starts[-1], 2)
        count = (skipped + box.sizes[-1] + 1) // 2
        packed = self.sources[0].read(box.along(len(self.shape) - 1, first, count)).view(torch.uint8)
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
        pairs = torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int64)  # both values of each byte
        unpacked = pairs.flatten().index_select(0, packed.flatten().int()).view(torch.float32).view(*box.sizes[:-1], -1)
        out.copy_(unpacked.narrow(-1, skipped, box.sizes[-1]))


class Dequantised(Lazy):
    """Codes times one scale for each block. The last block of a dimension may be partial.

    The product is made in float32 and rounded once, to the dtype in which it is read.
    Scales that are stored as plain bytes are biased exponents of two (E8M0).
    """

    def __init__(self, codes: Lazy, scales: Lazy, block: Shape, dtype: torch.dtype) -> None:
        if scales.shape != block_counts(codes.shape, block):
            raise ValueError(f"{list(scales.shape)} scales do not fit {list(codes.shape)} in blocks of {list(block)}")
        self.sources, self.block, self.shape, self.dtype = (codes, scales), block, codes.shape, dtype

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[0].cuts

    def fill(self, box: Box, out: torch.Tensor) -> None:
        codes, scales = self.sources
        firsts = tuple(start // length for start, length in zip(box.starts, self.block))
        ends = block_counts(tuple(span.stop for span in box.slices), self.block)
        covered = Box(firsts, tuple(end - first for first, end in zip(firsts, ends)))
        factors = scales.read(covered, torch.float32)
        if scales.dtype == torch.uint8:
            factors = (factors - _EXPONENT_BIAS).exp2()
        for dim, length in enumerate(self.block):
            if length > 1 and covered.sizes[dim] > 1:
                repeated = factors.repeat_interleave(length, dim)
                factors = repeated.narrow(dim, box.starts[dim] % length, box.sizes[dim])
        out.copy_(codes.read(box, torch.float32).mul_(factors))


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // length) for size, length in zip(shape, block))
