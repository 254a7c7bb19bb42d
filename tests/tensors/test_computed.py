"""Merges that take many bands, against the same arithmetic on whole tensors."""

import pickle

import pytest
import torch

from fsdp_convert.tensors.boxes import blocks
from fsdp_convert.tensors.computed import LowRank, Rescaled
from fsdp_convert.tensors.lazy import InMemory, cast
from fsdp_convert.tensors.proxy import trace


def in_bands(tensor, limit):
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    for box in blocks(tensor.shape, limit):
        out[box.slices] = tensor.read(box)
    return out


def factors(*experts):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(*experts, *shape, generator=generator) for shape in ((13, 11), (13, 3), (3, 11))]


@pytest.mark.parametrize("experts", [(), (4,)])
@pytest.mark.parametrize("limit", [5, 30, 300])
def test_a_low_rank_update_is_the_same_in_any_bands(experts, limit):
    weight, left, right = factors(*experts)
    merged = pickle.loads(pickle.dumps(LowRank(InMemory(weight), InMemory(left), InMemory(right), 1.5)))
    torch.testing.assert_close(in_bands(merged, limit), weight + 1.5 * left @ right)


@pytest.mark.parametrize("dim", [0, 1])
def test_rescaling_gives_each_row_or_column_its_length(dim):
    weight = factors()[0]
    lengths = torch.arange(1.0, 1 + weight.shape[dim])
    result = in_bands(Rescaled(InMemory(weight), InMemory(lengths), dim), 7)
    torch.testing.assert_close(result, torch.nn.functional.normalize(weight, dim=1 - dim) * lengths.unsqueeze(1 - dim))


def test_a_merge_into_16_bits_is_not_rounded_on_its_way_to_32():
    weight, left, right = factors()
    merged = LowRank(InMemory(weight.bfloat16()), InMemory(left), InMemory(right), 1e-4)
    torch.testing.assert_close(cast(merged, torch.float32).read(), weight.bfloat16().float() + 1e-4 * left @ right)
    assert not torch.equal(cast(merged, torch.float32).read(), merged.read().float())


def test_an_operator_without_a_streaming_form_is_still_exact():
    weight = factors()[0]
    traced = trace(lambda state: {"out": state["in"].flip(0)[2:] * 2}, {"in": InMemory(weight)})
    assert torch.equal(in_bands(pickle.loads(pickle.dumps(traced["out"])), 20), weight.flip(0)[2:] * 2)
