"""The dtype in which each tensor is written."""

import pytest
import torch
from torch import bfloat16, float16, float32

from fsdp_convert.errors import ConversionError
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk


@pytest.mark.parametrize(
    ("base", "stored", "choice", "written"),
    [
        (bfloat16, float32, "auto", bfloat16),
        (float16, float32, "auto", float16),
        (float32, bfloat16, "auto", bfloat16),
        (float16, bfloat16, "auto", bfloat16),
        (bfloat16, float16, "auto", float16),
        (bfloat16, float32, "keep", float32),
        (float32, float32, "float16", float16),
        (bfloat16, bfloat16, "float32", float32),
    ],
    ids=str,
)
def test_auto_only_narrows_master_weights(tmp_path, base, stored, choice, written):
    bench = Bench(tmp_path).publish(models.llama(), base)
    state = bench.train().to(stored).state_dict()
    report = bench.convert(state, dtype=choice)
    assert_same_tensors(tensors_on_disk(bench.output), {name: tensor.to(written) for name, tensor in state.items()})
    assert bench.written()["dtype"] == report.dtype == str(written).removeprefix("torch.")
    assert report.rounded == (written.itemsize < stored.itemsize)


def test_each_tensor_follows_its_counterpart_in_the_base(tmp_path):
    bench = Bench(tmp_path).publish(models.mixtral(), bfloat16)
    base = {name: t.float() if "norm" in name else t for name, t in tensors_on_disk(bench.base).items()}
    bench.replace_base_weights(base)
    bench.convert(bench.train())
    assert {name: t.dtype for name, t in tensors_on_disk(bench.output).items()} == {n: t.dtype for n, t in base.items()}


def test_a_base_without_weights_is_followed_by_its_config(tmp_path):
    bench = Bench(tmp_path).publish(models.llava(), bfloat16)
    live = bench.train()
    (bench.base / "model.safetensors").unlink()
    bench.convert(live)
    assert {tensor.dtype for tensor in tensors_on_disk(bench.output).values()} == {bfloat16}


def test_nested_configs_name_the_written_dtype(tmp_path):
    bench = Bench(tmp_path).publish(models.llava(), bfloat16)
    live = bench.train()
    bench.convert(live, dtype="keep")
    assert_same_tensors(type(live).from_pretrained(bench.output).state_dict(), live.state_dict())


def test_an_overflow_names_a_dtype_that_fits(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(), float16)
    state = bench.train().state_dict() | {"model.norm.weight": torch.full((16,), 1e5)}
    with pytest.raises(ConversionError, match=r"(?s)model\.norm\.weight.*bfloat16"):
        bench.convert(state)
    assert not bench.output.exists()
