"""Random shapes, boxes and tilings."""

from math import prod

import torch
from hypothesis import strategies as st

from fsdp_convert.tensors.boxes import Box, Shape

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def numbered(shape: Shape) -> torch.Tensor:
    """Every element differs, so any that is misplaced shows."""
    return torch.arange(prod(shape), dtype=torch.float32).reshape(shape)


@st.composite
def boxes(draw, shape: Shape) -> Box:
    starts = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(starts, tuple(draw(st.integers(1, size - start)) for size, start in zip(shape, starts)))


@st.composite
def tilings(draw, shape: Shape) -> list[Box]:
    """Boxes in any order that cover a shape once. They need not form a grid, and some may be empty."""
    pieces = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        box, dim = pieces.pop(draw(st.integers(0, len(pieces) - 1))), draw(st.integers(0, len(shape) - 1))
        at = draw(st.integers(0, box.sizes[dim]))
        pieces += [box.along(dim, box.starts[dim], at), box.along(dim, box.starts[dim] + at, box.sizes[dim] - at)]
    return draw(st.permutations(pieces))
