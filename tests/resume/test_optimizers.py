"""Optimizers of many kinds and groupings, whose state is kept by name."""

import json

import pytest
import torch
from transformers.optimization import Adafactor

from fsdp_convert import CheckpointError
from tests.resume.live import Live
from tests.training import loop, models
from tests.training.assertions import codes, note_text

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True),
    "amsgrad": lambda model: torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.8, 0.9), amsgrad=True),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), lr=0.01),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), lr=0.01, centered=True, momentum=0.5),
    "torch-adafactor": lambda model: torch.optim.Adafactor(model.parameters(), lr=0.01),
    "transformers-adafactor": lambda model: Adafactor(model.parameters(), lr=0.01, relative_step=False),
}


def three_groups(model):
    """The layers' group runs backwards, so that equal shapes meet other names than in the model's order."""
    layers = list(model.model.layers.parameters())[::-1]
    rest = [model.model.embed_tokens.weight, model.model.norm.weight]
    groups = [{"params": [model.lm_head.weight], "lr": 0.05}, {"params": layers}, {"params": rest, "eps": 1e-3}]
    return torch.optim.AdamW(groups, lr=0.01)


def last_layer_only(model):
    model.requires_grad_(False).model.layers[-1].requires_grad_()
    return loop.adamw(model)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_with_state_for_each_parameter_continues(name, tmp_path):
    live = Live.trained(tmp_path, OPTIMIZERS[name]).save_sharded()
    live.prepare()
    live.assert_continues()


@pytest.mark.parametrize("build", [models.t5, models.deberta, models.llava, models.mixtral])
def test_tied_unused_and_fused_parameters_continue(build, tmp_path):
    live = Live.trained(tmp_path, build=build).save_sharded()
    live.prepare()
    live.assert_continues()


def test_a_tie_that_training_broke_stays_broken(tmp_path):
    def untying(model):
        if model.lm_head.weight is model.model.embed_tokens.weight:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        return loop.adamw(model)

    live = Live.trained(tmp_path, untying, models.tied_llama).save_sharded()
    live.prepare()
    live.assert_continues(loop.adamw)


@pytest.mark.parametrize("with_state", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_parameter_keeps_its_state_under_either_name(with_state, tmp_path):
    live = Live.trained(tmp_path, build=models.tied_llama)
    state = live.named_state()
    state["state"][with_state] = state["state"].pop("model.embed_tokens.weight")
    state["param_groups"][0]["params"].append("lm_head.weight")
    live.save_sharded(state).prepare()
    live.assert_continues()


def test_custom_groups_load_into_the_script_that_made_them(tmp_path):
    live = Live.trained(tmp_path, three_groups).save_sharded()
    live.prepare()
    live.assert_continues()


def test_the_printed_lines_rebuild_custom_groups(tmp_path):
    live = Live.trained(tmp_path, three_groups).save_sharded()
    report = live.prepare()
    live.assert_continues(lambda model: torch.optim.AdamW(live.printed_groups(report, model)))


def test_fsdp1s_order_of_flat_units_gives_way_to_the_models(tmp_path):
    live = Live.trained(tmp_path)
    state = live.named_state()
    state["param_groups"][0]["params"].sort(key=lambda name: "layers" in name)
    live.save_sharded(state).prepare()
    live.assert_continues()


def test_groups_that_trainer_cannot_build_are_kept_with_a_warning(tmp_path):
    live = Live.trained(tmp_path, three_groups).save_sharded()
    assert "optimizer-groups-differ" in codes(live.prepare("trainer"), "warning")
    assert [group["lr"] for group in torch.load(live.output / "optimizer.pt")["param_groups"]] == [0.05, 0.01, 0.01]


def test_one_group_becomes_trainers_two_and_the_change_in_decay_is_named(tmp_path):
    live = Live.trained(tmp_path).save_sharded()
    assert "layers.0.input_layernorm" in note_text(live.prepare("trainer"), "weight-decay-changes", "warning")
    decayed, others = json.loads((live.output / "parameter_groups.json").read_text())
    assert all("norm" in name for name in others)
    assert not any("norm" in name for name in decayed)
    assert torch.load(live.output / "scheduler.pt")["last_epoch"] == loop.STEPS


def test_the_printed_lines_freeze_what_was_frozen(tmp_path):
    live = Live.trained(tmp_path, last_layer_only).save_sharded()
    model = models.llama()
    live.printed_groups(live.prepare("trainer"), model)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in live.model.parameters()]


def test_slots_that_are_dicts_keep_their_nesting(tmp_path):
    live = Live.trained(tmp_path)
    state = live.named_state()
    state["state"] = {name: {"inner": slots} for name, slots in state["state"].items()}
    live.save_sharded(state).prepare("fsdp")
    torch.testing.assert_close(torch.load(live.output / "optimizer.bin")["state"], state["state"], rtol=0, atol=0)


def _as_8_bit(slots):
    return {"state1": slots["exp_avg"].to(torch.uint8), "absmax1": torch.ones(1), "qmap1": torch.ones(256)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [(_as_8_bit, r"lm_head\.weight\.\w+"), (lambda _: {"exp_avg": torch.ones(358)}, r"lm_head.*\[358\]")],
)
def test_state_that_cannot_be_reassembled_is_refused_and_weights_only_goes_on(change, cause, tmp_path):
    live = Live.trained(tmp_path)
    state = live.named_state()
    state["state"]["lm_head.weight"] = change(state["state"]["lm_head.weight"])
    with pytest.raises(CheckpointError, match=f"{cause}.*--weights-only"):
        live.save_sharded(state).prepare()
    assert not live.output.exists()
    files = live.prepare(weights_only=True).files
    assert "pytorch_model.bin" in files
    assert "optimizer.bin" not in files


def test_state_of_a_parameter_outside_the_model_is_not_dropped(tmp_path):
    live = Live.trained(tmp_path)
    state = live.named_state()
    state["state"]["v_head.weight"] = {"exp_avg": torch.ones(3)}
    state["param_groups"][0]["params"].append("v_head.weight")
    with pytest.raises(CheckpointError, match=r"v_head\.weight"):
        live.save_sharded(state).prepare()


def test_a_checkpoint_without_an_optimizer_says_what_to_do(tmp_path):
    live = Live.trained(tmp_path).save_by_position()
    (live.checkpoint / "optimizer.bin").unlink()
    with pytest.raises(CheckpointError, match="--weights-only"):
        live.prepare()


def test_master_weights_keep_their_dtype_over_a_narrower_base(tmp_path):
    live = Live.trained(tmp_path).save_sharded()
    models.llama().bfloat16().save_pretrained(tmp_path / "base")
    assert live.prepare().dtype == "float32"
    live.assert_continues()
