"""The one comparer of tensors."""

import pytest
import torch

from fsdp_convert.tensors.compare import is_copy, same_values, sample_differs
from fsdp_convert.tensors.lazy import InMemory

VALUES = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))


def test_a_difference_in_the_last_value_escapes_only_the_sample():
    changed = VALUES.clone()
    changed[-1, -1] += 1
    assert not sample_differs(InMemory(changed), InMemory(VALUES))
    assert not is_copy(InMemory(changed), InMemory(VALUES))
    assert not same_values(InMemory(changed), InMemory(VALUES))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_were_loaded_in_half_precision_are_a_copy_but_not_the_same(dtype):
    for copy in (InMemory(VALUES.to(dtype)), InMemory(VALUES.to(dtype).float())):
        assert is_copy(copy, InMemory(VALUES))
        assert not same_values(copy, InMemory(VALUES))
    assert sample_differs(InMemory(VALUES), InMemory(VALUES.to(dtype)))


def test_tensors_of_other_shapes_differ():
    assert sample_differs(InMemory(VALUES[:-1]), InMemory(VALUES))
    assert not same_values(InMemory(VALUES[:-1]), InMemory(VALUES))
