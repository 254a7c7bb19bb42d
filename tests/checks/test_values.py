"""NaN, infinity and overflow, which every level refuses."""

import pytest
import torch
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert.errors import VerificationError
from tests.checks.outputs import DOWN, checkpoint_of


@pytest.fixture
def convert_with(case, tmp_path):
    """Convert a checkpoint in which the last rank holds one given value."""

    def convert(value, **options):
        weights = case("llama-full").state()
        weights[DOWN][-1, -1] = value
        checkpoint, base = checkpoint_of(weights, tmp_path), case("llama-full").base
        return fsdp_convert.convert(checkpoint, base=base, output=tmp_path / "out", verify="tensors", **options)

    return convert


@pytest.mark.parametrize("dtype", ["keep", "float16"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_diverged_checkpoint_is_refused(convert_with, tmp_path, value, dtype):
    with pytest.raises(VerificationError, match=DOWN):
        convert_with(value, dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def test_an_overflow_names_a_dtype_that_fits(convert_with):
    with pytest.raises(VerificationError, match=f"{DOWN}.*bfloat16"):
        convert_with(-7e4, dtype="float16")


@pytest.mark.parametrize(("value", "dtype"), [(7e4, "bfloat16"), (65504, "float16")])
def test_a_large_value_that_fits_is_written(convert_with, tmp_path, value, dtype):
    convert_with(value, dtype=dtype)
    assert load_file(tmp_path / "out/model.safetensors")[DOWN][-1, -1].item() == pytest.approx(value, rel=0.01)
