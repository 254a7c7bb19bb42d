"""Lazy views, against the same operations in torch."""

from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_convert.tensors import views
from fsdp_convert.tensors.lazy import InMemory, Lazy
from tests.tensors.strategies import boxes, numbered, shapes


def _factors(data, count: int) -> list[int]:
    shape = []
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return [*shape, count]


def _apply(data, lazy: Lazy, real: torch.Tensor) -> tuple[Lazy, torch.Tensor]:
    operation = data.draw(st.sampled_from(["reshape", "narrow", "select", "permute", "concat"]))
    if operation == "reshape" or not real.dim():
        shape = _factors(data, real.numel())
        return views.reshape(lazy, shape), real.reshape(shape)
    dim, box = data.draw(st.integers(0, real.dim() - 1)), data.draw(boxes(lazy.shape))
    start, size = box.starts[dim], box.sizes[dim]
    if operation == "narrow":
        return views.narrow(lazy, dim, start, size), real.narrow(dim, start, size)
    if operation == "select":
        return views.select(lazy, dim, start), real.select(dim, start)
    if operation == "permute":
        order = data.draw(st.permutations(range(real.dim())))
        return views.permute(lazy, order), real.permute(order)
    other = -1 - real.narrow(dim, start, size - 1)
    return views.concat([lazy, InMemory(other), lazy], dim), torch.cat([real, other, real], dim)


@pytest.mark.fuzz
@settings(max_examples=5 * settings().max_examples)
@given(shapes, st.data())
def test_any_box_of_any_chain_of_views_equals_torchs(shape, data):
    real = numbered(shape)
    lazy = InMemory(real)
    for _ in range(data.draw(st.integers(1, 5))):
        lazy, real = _apply(data, lazy, real)
    box = data.draw(boxes(lazy.shape))
    assert torch.equal(lazy.read(), real)
    assert torch.equal(lazy.read(box, torch.float64), real[box.slices].double())


def test_an_empty_tensor_can_be_reshaped():
    assert views.reshape(InMemory(torch.empty(0, 4)), (2, 0)).read().shape == (2, 0)


@pytest.mark.parametrize(
    "view",
    [
        lambda tensor: views.narrow(tensor, 0, 2, 2),
        lambda tensor: views.reshape(tensor, (prod(tensor.shape) + 1,)),
        lambda tensor: views.concat([tensor, views.transpose(tensor)]),
    ],
    ids=["narrow", "reshape", "concat"],
)
def test_a_view_that_does_not_fit_is_refused_at_once(view):
    with pytest.raises(ValueError, match="shape"):
        view(InMemory(numbered((3, 4))))


def test_a_piece_that_is_cut_back_out_of_fused_experts_draws_on_no_other():
    gates, ups = ([InMemory(torch.randn(3, 2)) for _ in range(6)] for _ in range(2))
    stacks = [views.concat([views.reshape(part, (1, 3, 2)) for part in parts]) for parts in (gates, ups)]
    fused = views.transpose(views.concat(stacks, 1), 1, 2)
    piece = views.select(views.narrow(fused, 2, 3, 3), 0, 4)
    assert [node for node in piece.nodes() if isinstance(node, InMemory)] == [ups[4]]
    assert torch.equal(piece.read(), ups[4].tensor.T)


def test_an_expert_that_went_through_a_flattened_layout_draws_on_no_other():
    """PEFT stores the factors of all experts as one matrix, with the rank and the expert along one side."""
    experts = [InMemory(torch.randn(3, 2)) for _ in range(6)]
    stack = views.concat([views.reshape(part, (1, 3, 2)) for part in experts])
    matrix = views.transpose(views.reshape(views.permute(stack, (2, 0, 1)), (12, 3)))
    assert torch.equal(matrix.read(), stack.read().permute(2, 0, 1).flatten(0, 1).T)
    piece = views.select(views.permute(views.reshape(matrix, (3, 2, 6)), (2, 0, 1)), 0, 4)
    assert [node for node in piece.nodes() if isinstance(node, InMemory)] == [experts[4]]
    assert torch.equal(piece.read(), experts[4].tensor)


@pytest.mark.fuzz
@settings(max_examples=5 * settings().max_examples)
@given(shapes, st.data())
def test_permutations_around_reshapes_equal_torchs(shape, data):
    real = numbered(shape)
    lazy = InMemory(real)
    for _ in range(3):
        order = data.draw(st.permutations(range(real.dim())))
        lazy, real = views.permute(lazy, order), real.permute(order)
        assert torch.equal(lazy.read(), real)
        edges = sorted(data.draw(st.lists(st.integers(0, real.dim()), max_size=3)))
        flat = [prod(real.shape[start:end]) for start, end in zip([0, *edges], [*edges, real.dim()])]
        lazy, real = views.reshape(lazy, flat), real.reshape(flat)
