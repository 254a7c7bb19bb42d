"""The geometry, against counting elements one by one."""

from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdp_convert.tensors.boxes import Box, blocks, reach, runs, tiles
from tests.tensors.strategies import boxes, numbered, shapes, tilings

pytestmark = pytest.mark.fuzz


def elements(shape, pieces) -> list[int]:
    return [int(value) for box in pieces for value in numbered(shape)[box.slices].flatten()]


def is_tiling(shape, pieces) -> bool:
    starts, sizes = (np.array(side, dtype=np.int64).reshape(len(pieces), len(shape)) for side in zip(*sorted(pieces)))
    return tiles(shape, starts, sizes)


@given(shapes, st.integers(1, 60), st.sets(st.integers(0, 7)))
def test_bands_hold_every_element_once_and_in_order(shape, limit, cuts):
    found = list(blocks(shape, limit, sorted(cuts)))
    assert elements(shape, found) == list(range(prod(shape)))
    assert all(0 < box.numel <= limit for box in found)


@given(shapes, st.data())
def test_runs_hold_exactly_a_flat_range(shape, data):
    start = data.draw(st.integers(0, prod(shape) - 1))
    stop = data.draw(st.integers(start + 1, prod(shape)))
    assert elements(shape, runs(shape, start, stop)) == list(range(start, stop))


@given(shapes, st.data())
def test_an_overlap_holds_the_elements_of_both_boxes(shape, data):
    first, second = data.draw(boxes(shape)), data.draw(boxes(shape))
    assert set(elements(shape, [first.overlap(second)])) == {*elements(shape, [first])} & {*elements(shape, [second])}


@given(shapes, st.data())
def test_reach_spans_a_view_from_its_first_element_to_its_last(shape, data):
    view = numbered(shape)[data.draw(boxes(shape)).slices]
    assert reach(view.shape, view.stride()) == view.max() - view.min() + 1


@given(shapes, st.data())
def test_a_tiling_is_told_from_one_with_a_box_replaced(shape, data):
    pieces = [box for box in data.draw(tilings(shape)) if box.numel]
    assert is_tiling(shape, pieces)
    pieces[0] = data.draw(boxes(shape))
    counts = torch.zeros(shape)
    for box in pieces:
        counts[box.slices] += 1
    assert is_tiling(shape, pieces) == bool((counts == 1).all())


def test_a_gap_is_not_hidden_by_an_overlap_of_the_same_size():
    assert not is_tiling((4, 4), [Box((0, 0), (2, 4)), Box((2, 0), (2, 2)), Box((2, 1), (2, 2))])
