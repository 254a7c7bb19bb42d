"""The lazy weighted mean of tensors."""

from collections.abc import Sequence
from functools import reduce

import torch

from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import Lazy


class Mean(Lazy):
    """Summed in float32, or wider if a source is, and rounded only as it is written to the caller's buffer."""

    def __init__(self, sources: Sequence[Lazy], weights: Sequence[float]) -> None:
        self.sources, self.shape = tuple(sources), sources[-1].shape
        self.dtype = reduce(torch.promote_types, (source.dtype for source in sources))
        # Equal weights become 1, so that a plain mean needs no products and has none of their rounding.
        self.factors = [weight / max(weights) for weight in weights]

    @property
    def band_numel(self) -> int:
        return super().band_numel // 2  # the sum and the next term are held at once

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[-1].cuts

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        parts = [part for source in self.sources if (part := source.narrowed(dim, start, size))]
        return Mean(parts, self.factors) if len(parts) == len(self.sources) else None

    def fill(self, box: Box, out: torch.Tensor) -> None:
        wide = torch.promote_types(self.dtype, torch.float32)
        terms = ((source.read(box, wide), factor) for source, factor in zip(self.sources, self.factors))
        # Not `add_(alpha=)`, which may fuse the product in part of a band, so that values would depend on the box.
        total = reduce(torch.Tensor.add_, (term if factor == 1 else term.mul_(factor) for term, factor in terms))
        out.copy_(total.div_(sum(self.factors)))
