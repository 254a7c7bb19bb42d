"""State that is kept by position gets names from evidence, or keeps its positions. It is never matched by guess."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.resume.live import Live
from tests.resume.test_optimizers import last_layer_only, three_groups
from tests.training import loop, models
from tests.training.assertions import assert_same_tensors, codes


def by_name(file):
    state = torch.load(file)["state"]
    return {f"{name}::{slot}": value for name, slots in state.items() for slot, value in slots.items()}


def assert_named_rightly(live):
    state = live.named_state()["state"]
    expected = {f"{name}::{slot}": value for name, slots in state.items() for slot, value in slots.items()}
    assert_same_tensors(by_name(live.output / "optimizer.bin"), expected)


def trainer_groups(model):
    decayed = tf.Trainer.get_decay_parameter_names(None, model)
    members = [[p for name, p in model.named_parameters() if (name in decayed) == first] for first in (True, False)]
    return torch.optim.AdamW([{"params": members[0]}, {"params": members[1], "weight_decay": 0.0}], lr=0.01)


def older_trainer_groups(model):
    """Before transformers 4.32, RMSNorm's weights were decayed."""
    members = [[p for name, p in model.named_parameters() if ("bias" in name) == last] for last in (False, True)]
    return torch.optim.AdamW([{"params": members[0]}, {"params": members[1], "weight_decay": 0.0}], lr=0.01)


@pytest.mark.parametrize("make_optimizer", [loop.adamw, trainer_groups, older_trainer_groups])
def test_a_known_order_gives_names_and_says_so(make_optimizer, tmp_path):
    live = Live.trained(tmp_path, make_optimizer, models.tied_qwen2).save_by_position()
    assert "optimizer-by-position" in codes(live.prepare("fsdp"), "assumption")
    assert_named_rightly(live)


def test_verls_shards_are_named_and_its_schedule_is_found(case, tmp_path):
    saved = case("verl-full")
    fsdp_convert.prepare_resume(saved.checkpoint, base=saved.base, target="fsdp", output=tmp_path / "out")
    assert_same_tensors(by_name(tmp_path / "out/optimizer.bin"), saved.optimizer_state())
    assert torch.load(tmp_path / "out/scheduler.bin")["base_lrs"] == [loop.LEARNING_RATE]


def test_the_order_of_the_model_that_saved_prevails_where_shapes_cannot_tell(tmp_path):
    def keys_last():
        model = models.llama()
        for attention in (layer.self_attn for layer in model.model.layers):
            own = attention._modules
            attention._modules = {name: own[name] for name in ("q_proj", "v_proj", "k_proj", "o_proj")} | own
        return model

    live = Live.trained(tmp_path, build=keys_last).save_by_position()
    live.prepare("fsdp")
    assert_named_rightly(live)
    live.prepare("accelerate")
    live.assert_continues()


def test_names_that_the_optimizer_recorded_prevail(tmp_path):
    def layers_swapped(model):
        named = sorted(model.named_parameters(), key=lambda item: item[0].replace("layers.0", "layers.2"))
        return torch.optim.AdamW(named, lr=0.01)

    live = Live.trained(tmp_path, layers_swapped).save_by_position()
    assert not codes(live.prepare("fsdp"), "assumption")
    assert_named_rightly(live)


@pytest.mark.parametrize("make_optimizer", [three_groups, last_layer_only])
def test_an_unknown_order_keeps_its_positions_and_is_never_named(make_optimizer, tmp_path):
    live = Live.trained(tmp_path, make_optimizer).save_by_position()
    with pytest.raises(CheckpointError, match="--weights-only"):
        live.prepare("fsdp")
    assert "optimizer-order-unknown" in codes(live.prepare(), "warning")
    live.assert_continues()


def test_flat_state_is_refused(tmp_path):
    live = Live.trained(tmp_path)
    flat = {"state": {0: {"exp_avg": torch.ones(7001)}}, "param_groups": [{"params": [0], "lr": 0.1}]}
    with pytest.raises(CheckpointError, match=r"\[7001\].*--weights-only"):
        live.save_by_position(flat).prepare()


def test_each_ranks_own_flat_piece_is_refused(tmp_path):
    live = Live.trained(tmp_path)
    for rank in range(2):
        piece = {"state": {0: {"exp_avg": torch.rand(16)}}, "param_groups": [{"params": [0], "lr": 0.1}]}
        torch.save(live.model.state_dict(), live.checkpoint / f"model_world_size_2_rank_{rank}.pt")
        torch.save(piece, live.checkpoint / f"optim_world_size_2_rank_{rank}.pt")
    with pytest.raises(CheckpointError, match=r"state\.0\.exp_avg"):
        live.prepare()
