"""A schedule-free optimizer's saves, in the forms that the schedulefree package gives its state."""

import peft
import pytest
import torch

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.libraries.training import moved
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

ADAMW = {"betas": (0.9, 0.999), "weight_lr_power": 2.0, "train_mode": True}
GROUPS = {
    "AdamW": ADAMW,
    "SGD": {"momentum": 0.9, "weight_lr_power": 2.0, "train_mode": True},
    "reference wrapper": {},
    "eval mode": ADAMW | {"train_mode": False},
    "closure": {"betas": (0.9, 0.999), "weight_lr_power": 2.0},
}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path).publish(models.tied_llama())


def optimizer_of(model, group, *, moves=True, keeps_x=False):
    """The optimizer's state. If it `moves`, the model goes from x to y, as in `optimizer.train()`."""
    state = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            x = parameter.detach().clone()
            state[name] = {"z": x + 0.1 * torch.randn_like(x)} | ({"x": x} if keeps_x else {})
            parameter.data.lerp_(state[name]["z"], 0.1 * moves)
    return {"state": state, "param_groups": [group | {"lr": 0.1, "weight_sum": 0.5, "params": list(state)}]}


def copied(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def assert_written(output, expected, count):
    written = tensors_on_disk(output)
    assert len(written) == count
    torch.testing.assert_close(written, {name: expected[name] for name in written})


@pytest.mark.parametrize(("kind", "raw"), [*((kind, False) for kind in GROUPS), ("AdamW", True)])
def test_the_output_has_the_weights_that_eval_gives(bench, kind, raw):
    live = bench.train()
    expected, moves = copied(live.state_dict()), kind not in ("eval mode", "closure")
    optimizer = optimizer_of(live, GROUPS[kind], moves=moves, keeps_x=kind == "reference wrapper")
    write_dcp({"optimizer": optimizer}, bench.checkpoint / "optimizer_0")
    bench.convert(live, raw=raw, strict=not raw, verify="full")
    assert_written(bench.output, expected, len(expected) - (not raw))  # the head stays tied
    fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)


def test_a_witness_of_the_training_weights_does_not_refuse_those_for_evaluation(bench):
    live = bench.train()
    write_dcp({"optimizer": optimizer_of(live, ADAMW)}, bench.checkpoint / "optimizer_0")
    fsdp_convert.save_config(live, bench.checkpoint, witness=True)
    assert "witness-unused" in {note.code for note in bench.convert(live, strict=True).notes}


def test_state_without_names_is_matched_by_order(bench):
    live = bench.train()
    expected, optimizer = copied(live.state_dict()), optimizer_of(live, ADAMW)
    optimizer["state"] = dict(enumerate(optimizer["state"].values()))
    optimizer["param_groups"][0]["params"] = list(optimizer["state"])
    bench.checkpoint.mkdir(parents=True)
    torch.save(live.state_dict(), bench.checkpoint / "pytorch_model.bin")
    torch.save(optimizer, bench.checkpoint / "optimizer.pt")
    fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output, verify="tensors")
    assert_written(bench.output, expected, len(expected) - 1)


def test_an_adapter_is_matched_though_its_keys_lack_its_name(bench):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["model.norm"])
    live = moved(peft.get_peft_model(bench.base_class.from_pretrained(bench.base), config))
    expected = copied(peft.get_peft_model_state_dict(live))
    write_dcp({"optimizer": optimizer_of(live, ADAMW)}, bench.checkpoint / "optimizer_0")
    config.save_pretrained(bench.checkpoint)
    bench.convert(peft.get_peft_model_state_dict(live), verify="tensors")
    assert_written(bench.output, expected, len(expected))


def test_a_moving_average_beside_the_model_is_left_as_it_is(bench):
    live = bench.train()
    optimizer = optimizer_of(live, ADAMW)
    average = {name: 1.01 * tensor for name, tensor in live.state_dict().items()}
    write_dcp({"model": live.state_dict(), "ema": average, "optimizer": optimizer}, bench.checkpoint)
    fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output, select="ema", verify="tensors")
    assert_written(bench.output, average, len(average) - 1)


def test_the_wrapper_is_refused_since_it_saves_too_little(bench):
    live = bench.train()
    write_dcp({"optimizer": optimizer_of(live, {"betas": (0.9, 0.999)})}, bench.checkpoint / "optimizer_0")
    with pytest.raises(CheckpointError, match="ScheduleFreeWrapper"):
        bench.convert(live)


def test_lost_state_is_refused_and_not_taken_for_no_optimizer(bench):
    live = bench.train()
    folder = write_dcp({"optimizer": optimizer_of(live, ADAMW)}, bench.checkpoint / "optimizer_0")
    (folder / "__1_0.distcp").unlink()
    with pytest.raises(CheckpointError, match="__1_0"):
        bench.convert(live)


def test_training_resumes_from_the_weights_as_stored(bench):
    live = bench.train()
    write_dcp({"optimizer": optimizer_of(live, ADAMW)}, bench.checkpoint / "optimizer_0")
    write_trainer_checkpoint(live.state_dict(), bench.checkpoint)
    fsdp_convert.prepare_resume(bench.checkpoint, base=bench.base, output=bench.output, target="accelerate")
    assert_same_tensors(torch.load(bench.output / "pytorch_model.bin"), live.state_dict())
