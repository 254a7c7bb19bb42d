"""How alike two lazy tensors are, judged from a sample. A sample can show a difference, but never equality."""

import math

import torch

from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import Lazy

SAMPLE_NUMEL = 16_384  # the cosine of this many unrelated values is about 0.01


def sample_box(box: Box, limit: int = SAMPLE_NUMEL) -> Box:
    """At most `limit` elements from the start of a box, in whole rows where they fit, so that one read gets them."""
    sizes = []
    for size in reversed(box.sizes):
        sizes.append(min(size, max(1, limit)))
        limit //= max(1, size)
    return Box(box.starts, tuple(reversed(sizes)))


def sample(tensor: Lazy, box: Box | None = None, limit: int = SAMPLE_NUMEL) -> torch.Tensor:
    """The first values of a box, or of the whole tensor, as a flat float64 tensor."""
    return tensor.read(sample_box(Box.whole(tensor.shape) if box is None else box, limit), torch.float64).flatten()


def cosine(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """The cosine of two samples, each less its mean, so that two norms' weights are not alike merely for being near 1.

    None where a sample is constant or not finite, and so says nothing.
    """
    first, second = first - first.mean(), second - second.mean()
    lengths = float(first.norm() * second.norm())
    return float(first @ second) / lengths if 0 < lengths < math.inf else None
