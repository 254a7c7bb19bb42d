"""The optimizer and the scheduler as other trainers, and older versions, name and nest them."""

import re

import pytest
import torch
import transformers as tf

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.resume.live import Live
from tests.resume.test_positions import by_name
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes
from tests.training.synthetic import write_dcp

TITAN = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    r"self_attn.(\w)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def as_titan(name, tensor):
    if re.search("[qk]_proj", name) and tensor.ndim:
        tensor = tensor.view(-1, 2, 4, 16).transpose(1, 2).reshape(tensor.shape)  # RoPE's pairs side by side
    for pattern, replacement in TITAN.items():
        name = re.sub(pattern, replacement, name)
    return {name: tensor}


def as_version_4(name, tensor):
    """Each of Mixtral's experts has its own three matrices."""
    stem, _, last = name.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
    if not stem.endswith("experts"):
        return {f"{stem}.{last}": tensor}
    matrices, pieces = ("w1", "w3") if last == "gate_up_proj" else ("w2",), {}
    for expert in range(4):
        parts = tensor[expert].chunk(len(matrices)) if tensor.ndim else [tensor] * len(matrices)
        pieces |= {f"{stem}.{expert}.{matrix}.weight": part.clone() for matrix, part in zip(matrices, parts)}
    return pieces


def respelled(live, spell):
    """The weights and the optimizer's state dict, with each tensor through `spell`."""
    weights = {key: part for name, t in live.model.state_dict().items() for key, part in spell(name, t).items()}
    saved, state = live.named_state(), {}
    for name, slots in saved["state"].items():
        for slot, tensor in slots.items():
            for key, part in spell(name, tensor).items():
                state.setdefault(key, {})[slot] = part
    return weights, {"state": state, "param_groups": [saved["param_groups"][0] | {"params": list(weights)}]}


@pytest.mark.parametrize("name", ["composer", "lightning-fabric", "dcp-app-state", "old-llama-full-state-dict"])
def test_a_trainers_state_arrives_under_the_models_names(case, name, tmp_path):
    saved = case(name)
    fsdp_convert.prepare_resume(saved.checkpoint, base=saved.base, target="fsdp", output=tmp_path / "out")
    assert_same_tensors(by_name(tmp_path / "out/optimizer.bin"), saved.optimizer_state())
    assert_same_tensors(torch.load(tmp_path / "out/pytorch_model_fsdp.bin"), saved.state())


def test_torchtitans_moments_are_renamed_and_permuted_as_its_weights_are(tmp_path):
    live = Live.trained(tmp_path)
    weights, saved = respelled(live, as_titan)
    settings = {key: value for key, value in saved["param_groups"][0].items() if key != "params"}
    flat = {f"state.{name}.{slot}": value for name, slots in saved["state"].items() for slot, value in slots.items()}
    flat |= {f"param_groups.{name}.{key}": value for name in weights for key, value in settings.items()}
    schedule = {"last_epoch": 2, "base_lrs": [0.01], "lr_lambdas": [{}]}
    write_dcp(weights | {"optimizer": flat, "lr_scheduler": schedule}, live.checkpoint)
    live.prepare()
    live.assert_continues()
    scheduler = tf.get_linear_schedule_with_warmup(live.optimizer, 1, 10)
    scheduler.load_state_dict(torch.load(live.output / "scheduler.bin"))
    assert scheduler.last_epoch == 2


def test_the_moments_of_version_4s_experts_are_fused(tmp_path):
    live = Live.trained(tmp_path, build=models.mixtral)
    weights, state = respelled(live, as_version_4)
    live.save_sharded(state, weights).prepare()
    live.assert_continues()


def test_version_4s_experts_are_fused_from_positions_too(tmp_path):
    live = Live.trained(tmp_path, build=models.mixtral)
    weights, saved = respelled(live, as_version_4)
    state = {position: saved["state"][name] for position, name in enumerate(weights)}
    groups = [saved["param_groups"][0] | {"params": list(state)}]
    live.save_by_position({"state": state, "param_groups": groups}, weights).prepare()
    live.assert_continues()


def test_experts_that_differ_in_their_state_are_not_fused_in_silence(tmp_path):
    live = Live.trained(tmp_path, build=models.mixtral)
    weights, state = respelled(live, as_version_4)
    rare = "model.layers.0.block_sparse_moe.experts.0.w2.weight"
    state["state"][rare]["step"] = torch.tensor(1.0)
    assert "tied-step-counts" in codes(live.save_sharded(state, weights).prepare(), "warning")
    del state["state"][rare]
    with pytest.raises(CheckpointError, match=rare):
        live.save_sharded(state, weights).prepare()


def test_lightnings_schedule_is_found_beside_its_shards(tmp_path):
    live = Live.trained(tmp_path)
    weights = live.model.state_dict(prefix="net.")
    write_dcp({"state_dict": weights, "optimizer_0": live.named_state("net.")}, live.checkpoint)
    steps = [torch.optim.lr_scheduler.LinearLR(live.optimizer, 1.0), torch.optim.lr_scheduler.StepLR(live.optimizer, 3)]
    schedule = torch.optim.lr_scheduler.SequentialLR(live.optimizer, steps, [5]).state_dict()
    torch.save({"lr_schedulers": [schedule], "global_step": 2}, live.checkpoint / "meta.pt")
    live.prepare()
    live.assert_continues()
    assert torch.load(live.output / "scheduler.bin").items() >= schedule.items()
