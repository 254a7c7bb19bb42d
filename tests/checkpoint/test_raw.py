"""--raw consolidates any checkpoint under the names that `load_state_dict` takes."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.errors import CheckpointError
from tests.checkpoint.reading import read, weights
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp


def test_a_custom_module_is_consolidated_without_its_optimizer(case, tmp_path):
    saved = case("custom-module")
    report = fsdp_convert.convert(saved.checkpoint, raw=True, output=tmp_path / "out", verify="full")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), saved.state())
    assert set(report.unused.values()) == {"optimizer state"}


def test_raw_is_suggested_where_no_base_is_known(cli, tmp_path):
    cli.inline(write_dcp({"model": weights()}, tmp_path / "saved")).refused("--base", "--raw")


def test_a_diffusers_folder_is_consolidated(cli, tmp_path):
    unet = tmp_path / "pipeline" / "unet"
    unet.mkdir(parents=True)
    (unet / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    save_file(weights(), unet / "diffusion_pytorch_model.safetensors")
    cli.inline(unet).refused("--raw")
    cli.inline(unet.parent, "--raw", "-o", "out").succeeded()
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), weights())


def test_a_cast_leaves_integers_alone(tmp_path):
    state = weights() | {"seen": torch.tensor([1 << 40])}
    saved = write_dcp({"model": state}, tmp_path / "saved")
    assert fsdp_convert.convert(saved, raw=True, dtype="bfloat16", output=tmp_path / "out").rounded
    expected = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), expected)


def test_several_models_keep_their_prefixes_unless_one_is_selected(tmp_path):
    write_dcp({"unet": weights(1), "ema": weights(2)}, tmp_path)
    assert {name.partition(".")[0] for name in read(tmp_path)} == {"unet", "ema"}
    assert_same_tensors(read(tmp_path, select="ema"), weights(2))
    with pytest.raises(CheckpointError, match="ema, unet"):
        read(tmp_path, select="vae")


@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"state_dict": state, "step": torch.tensor(3)}])
def test_weights_that_are_named_like_training_state_are_kept(tmp_path, nest):
    state = weights() | {"step": torch.tensor(5), "opt": torch.ones(2), "scaler.mean": torch.ones(3)}
    torch.save(nest(state), tmp_path / "saved.pt")
    assert_same_tensors(read(tmp_path / "saved.pt"), state)


def test_a_dtype_that_safetensors_lacks_is_refused_by_name(tmp_path):
    torch.save({"scale": torch.ones(2).to(torch.float8_e4m3fnuz)}, tmp_path / "saved.pt")
    with pytest.raises(CheckpointError, match=r"scale.*float8_e4m3fnuz"):
        fsdp_convert.convert(tmp_path / "saved.pt", raw=True, output=tmp_path / "out")
