"""Models whose class transformers lacks, such as a draft head for speculative decoding."""

import json

import pytest
import torch

import fsdp_convert
from fsdp_convert.errors import ModelError
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_dcp

CONFIGS = {
    "a known model type": {"architectures": ["LlamaForCausalLMEagle3"]},
    "an unknown model type": {"architectures": ["Eagle3Speculator"], "model_type": "eagle3"},
    "no model type": {"architectures": ["Eagle3Speculator"], "model_type": None},
}


@pytest.fixture
def draft(tmp_path) -> dict[str, torch.Tensor]:
    (target := models.llama()).save_pretrained(tmp_path / "target")
    state = {f"midlayer.{name}": tensor for name, tensor in target.model.layers[0].state_dict().items()}
    state |= {"norm.weight": target.model.norm.weight.detach(), "fc.weight": torch.randn(4, 12), "d2t": torch.arange(5)}
    write_dcp({"model": state}, tmp_path / "step-5")
    return state


def write_config(tmp_path, changes: dict) -> dict:
    config = json.loads((tmp_path / "target" / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value is not None}
    (tmp_path / "draft").mkdir(exist_ok=True)
    (tmp_path / "draft" / "config.json").write_text(json.dumps(config))
    return config


def convert(tmp_path, base: str, **options):
    return fsdp_convert.convert(tmp_path / "step-5", base=tmp_path / base, output=tmp_path / "out", **options)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_refusal_offers_raw_which_carries_the_config(tmp_path, draft, kind):
    config = write_config(tmp_path, CONFIGS[kind])
    with pytest.raises(ModelError, match="--raw"):
        convert(tmp_path, "draft")
    assert "config-copied" in codes(convert(tmp_path, "draft", raw=True, strict=True))
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), draft)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config
    assert not fsdp_convert.verify(tmp_path / "out", against=tmp_path / "step-5").failure


def test_a_changed_config_is_another_output(tmp_path, draft):
    write_config(tmp_path, CONFIGS["a known model type"])
    convert(tmp_path, "draft", raw=True)
    write_config(tmp_path, {"draft_vocab_size": 5})
    with pytest.raises(fsdp_convert.ConversionError, match="--overwrite"):
        convert(tmp_path, "draft", raw=True, skip_existing=True)


def test_the_config_of_a_model_with_other_tensors_is_not_carried(tmp_path, draft):
    convert(tmp_path, "target", raw=True)
    assert not (tmp_path / "out" / "config.json").exists()


def test_the_config_of_a_model_with_other_shapes_is_not_carried(tmp_path, draft):
    write_dcp({"model": models.llama(vocab_size=80).state_dict()}, tmp_path / "step-6")
    fsdp_convert.convert(tmp_path / "step-6", base=tmp_path / "target", output=tmp_path / "out", raw=True)
    assert not (tmp_path / "out" / "config.json").exists()


def test_a_subclass_that_changes_no_tensor_converts_as_the_librarys_class(tmp_path, draft):
    write_config(tmp_path, {"architectures": ["MyLlama"]})
    write_dcp({"model": (state := tensors_on_disk(tmp_path / "target"))}, tmp_path / "step-6")
    fsdp_convert.convert(tmp_path / "step-6", base=tmp_path / "draft", output=tmp_path / "out", verify="tensors")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), state)
