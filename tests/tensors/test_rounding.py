"""Stochastic rounding: which values it may give, how often, and what its noise depends on."""

import pytest
import torch

from fsdp_convert.tensors.boxes import Box, blocks
from fsdp_convert.tensors.lazy import InMemory
from fsdp_convert.tensors.rounding import Noise, Rounded
from fsdp_convert.tensors.views import concat, narrow, transpose

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def rounded(values, dtype):
    return Rounded(InMemory(values), dtype, Noise("weight", tuple(values.shape)))


def grid(dtype):
    """Every finite value, in ascending order."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    return values[values.isfinite()].unique()


@halves
def test_a_value_on_the_grid_never_moves(dtype):
    values = grid(dtype).expand(16, -1)
    assert torch.equal(rounded(values, dtype).read().float(), values)


@halves
def test_every_value_goes_to_one_of_its_neighbours(dtype):
    below, above = grid(dtype)[:-1], grid(dtype)[1:]
    found = rounded(below + torch.tensor([[0.01], [0.5], [0.99]]) * (above - below), dtype).read()
    assert ((found == below) | (found == above)).all()


@halves
@pytest.mark.parametrize("value", [1.0001, -0.99999, 0.0123456, 3e-6, -1e-8, 65503.0])
def test_the_mean_is_the_exact_value(dtype, value):
    found = rounded(torch.full((1 << 16,), value), dtype).read().double()
    assert abs(found.mean() - torch.tensor(value)) < (found.max() - found.min()) / 2**12


@halves
def test_only_what_overflows_to_nearest_becomes_infinite(dtype):
    largest, nan = torch.finfo(dtype).max, torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values = torch.tensor([largest * 1.0001, -largest * 1.0001, largest * 1.003, -torch.inf, nan]).expand(999, -1)
    torch.testing.assert_close(rounded(values, dtype).read(), values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (140_001,), (37, 53), (3, 5, 7, 2)], ids=str)
def test_the_noise_does_not_depend_on_the_blocks(shape):
    noise = Noise("weight", shape)
    whole = noise.uniform(Box.whole(shape))
    for box in blocks(shape, 1 + whole.numel() // 50):
        assert torch.equal(noise.uniform(box), whole[box.slices])
    assert not torch.equal(Noise("other", shape).uniform(Box.whole(shape)), whole)


def test_the_noise_is_the_same_in_every_release():
    assert Noise("lm_head.weight", (9, 9)).integers(Box((4, 3), (2, 2))).tolist() == [[52903, 59344], [49107, 62004]]


def test_the_noise_has_no_more_structure_than_independent_values():
    noise = Noise("weight", (512, 512)).uniform(Box.whole((512, 512))) - 0.5
    assert torch.linalg.matrix_norm(noise, 2) < 1.1 * 2 * (512 / 12) ** 0.5


def test_an_expert_that_is_cut_out_and_transposed_keeps_its_values():
    experts = concat([InMemory(torch.randn(1, 6, 5)) for _ in range(4)])
    fused = Rounded(experts, torch.bfloat16, Noise("experts", experts.shape))
    part = transpose(narrow(narrow(fused, 1, 3, 3), 0, 2, 1))
    assert torch.equal(part.read(), fused.read()[2:3, 3:].mT)
