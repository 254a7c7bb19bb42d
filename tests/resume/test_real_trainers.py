"""Runs that DeepSpeed's and verl's own code saved or loads. `make test-trainers` installs the two."""

import importlib
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import DistributedType, PartialState

from tests.resume.runs import END, HALF, ON_CPU, alone
from tests.training import loop, models
from tests.training.batches import training_batch
from tests.training.ranks import run_on_ranks
from tests.training.recipes.trainer import make_trainer
from tests.training.starting import with_lora

pytestmark = pytest.mark.slow
STEPS, TOLERANCE = END + 1, 1e-5
AUTO = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", "gradient_clipping": "auto"}
WARMUP = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": HALF, "warmup_type": "linear"}
# DeepSpeed's own optimizer has one group. Its own scheduler saves no peak rate, and is still below that at the save.
OWN = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": WARMUP},
}


def installed(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"`make test-trainers` installs {name}")


def assert_goes_on(unbroken, resumed, fresh):
    """The first loss after a save depends on the weights alone, and the others on the optimizer and the schedule."""
    assert resumed == pytest.approx(unbroken, abs=TOLERANCE)
    assert fresh[0] == pytest.approx(unbroken[0], abs=TOLERANCE)
    assert abs(fresh[1] - unbroken[1]) > 100 * TOLERANCE


def _model(has_lora):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_pretrained("base")
    return with_lora(model) if has_lora else model


def _fit(has_lora, arguments, start=None):
    """The user's training script, and the losses after the save."""
    trainer = make_trainer(_model(has_lora), max_steps=STEPS, save_steps=HALF, **arguments)
    trainer.train(resume_from_checkpoint=start)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][HALF - STEPS :]


def _fit_with_zero(has_lora, arguments):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # which would need a compiler
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)  # it would see no ranks
    return _fit(has_lora, {"layout": None, "use_cpu": False, "output_dir": "run"} | arguments)


def _under_fsdp(start, has_lora, arguments):
    state = start / "trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"logging_steps": 1}))
    return run_on_ranks(3, _fit, has_lora, arguments, str(start), cwd=start.parent, env=ON_CPU)[0]


def _go_on_under_fsdp(cli, folder, has_lora, arguments, run="run"):
    """The losses on three FSDP2 ranks, and the same after the optimizer's moments are left out."""
    words = ["prepare-resume", f"{run}/checkpoint-{HALF}", "--base", "base", "--for", "dcp"]
    cli(*words, "-o", "resumed").succeeded()
    cli(*words, "-o", "fresh", "--weights-only").succeeded()
    return [_under_fsdp(folder / start, has_lora, arguments) for start in ("resumed", "fresh")]


def test_trainer_goes_from_one_process_to_fsdp(cli, tmp_path):
    models.tied_llama().save_pretrained(tmp_path / "base")
    unbroken = alone(_fit, False, {"layout": None, "output_dir": "run"}, cwd=tmp_path)
    assert_goes_on(unbroken, *_go_on_under_fsdp(cli, tmp_path, False, {}))


def test_trainer_starts_from_a_model_folder_and_saves(cli, tmp_path):
    (model := models.tied_llama()).save_pretrained(tmp_path / "base")
    loop.train(model, loop.adamw(model))
    model.save_pretrained(tmp_path / "tuned")
    cli("prepare-resume", "tuned", "--for", "dcp", "-o", "start").succeeded()
    arguments = {"learning_rate": 0.0, "output_dir": "run"}
    losses = _under_fsdp(tmp_path / "start", False, arguments)
    assert losses[0] == pytest.approx(model(**training_batch(model)).loss.item(), abs=TOLERANCE)
    assert (tmp_path / f"run/checkpoint-{STEPS}/trainer_state.json").is_file()


def _own_loop(has_two_groups):
    """A loop without a scheduler. Its two groups are those that Trainer would build."""
    model, losses = _model(False).train(), []
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(
        groups if has_two_groups else model.parameters(), loop.LEARNING_RATE, weight_decay=0.0
    )
    for step in range(1, STEPS + 1):
        losses.append(model(**training_batch(model)).loss.item())
        loop.train(model, optimizer, steps=1)
        if step == HALF:
            (folder := Path(f"run/checkpoint-{HALF}")).mkdir(parents=True)
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
    return losses[HALF:]


@pytest.mark.parametrize("has_two_groups", [True, False])
def test_trainer_goes_on_from_a_loop_without_it(cli, tmp_path, has_two_groups):
    models.tied_llama().save_pretrained(tmp_path / "base")
    arguments = {"lr_scheduler_type": "constant", "max_grad_norm": 0.0, "weight_decay": 0.0}
    unbroken, run = alone(_own_loop, has_two_groups, cwd=tmp_path), "run" if has_two_groups else "resume"
    if not has_two_groups:
        cli("prepare-resume", "run", "--base", "base", "--for", "trainer").succeeded()
    assert_goes_on(unbroken, *_go_on_under_fsdp(cli, tmp_path, False, arguments, run))


@installed("deepspeed")
@pytest.mark.parametrize(
    ("stage", "has_lora", "config"), [(2, False, {}), (3, False, {}), (3, True, {}), (2, False, OWN)]
)
def test_trainer_goes_from_zero_to_fsdp(cli, tmp_path, stage, has_lora, config):
    models.tied_llama().save_pretrained(tmp_path / "base")
    arguments = {"lr_scheduler_type": "constant", "warmup_steps": HALF, "weight_decay": 0.0} if config else {}
    zero = {"deepspeed": AUTO | config | {"zero_optimization": {"stage": stage, "sub_group_size": 5000}}}
    unbroken = run_on_ranks(2, _fit_with_zero, has_lora, arguments | zero, cwd=tmp_path, env=ON_CPU)[0]
    assert_goes_on(unbroken, *_go_on_under_fsdp(cli, tmp_path, has_lora, arguments))


def _verl_worker(has_lora, start=None, contents=("model", "optimizer", "extra")):
    """A model as verl's FSDP2 engine builds it, which its checkpoint manager saves or loads."""
    sys.modules["verl.workers.engine"] = mock.MagicMock()  # unused here, and it would import the rest of verl
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
    from verl.utils.fsdp_utils import apply_fsdp2
    from verl.utils.torch_functional import get_cosine_schedule_with_warmup

    model, losses = _model(has_lora).train(), []
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=["fsdp"])
    apply_fsdp2(model, {"mesh": mesh}, {})
    optimizer = torch.optim.AdamW(model.parameters(), loop.LEARNING_RATE)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 0, STEPS)
    manager = FSDPCheckpointManager(model, optimizer, scheduler, checkpoint_config={"load_contents": contents})
    manager.load_checkpoint(start)
    while scheduler.last_epoch < STEPS:
        (loss := model(**training_batch(model)).loss).backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        losses.append(loss.item())
        if scheduler.last_epoch == HALF:
            manager.save_checkpoint(f"run/global_step_{HALF}/actor")
    return losses[HALF - STEPS :]


@installed("verl")
@pytest.mark.parametrize("has_lora", [False, True])
def test_verl_goes_from_two_ranks_to_three(cli, tmp_path, has_lora):
    def losses(ranks, *arguments):
        return run_on_ranks(ranks, _verl_worker, has_lora, *arguments, cwd=tmp_path, env=ON_CPU)[0]

    models.tied_llama().save_pretrained(tmp_path / "base")
    unbroken, start = losses(2), f"resume/global_step_{HALF}/actor"
    cli("prepare-resume", "run", "--for", "verl", "--world-size", 3).succeeded()
    assert_goes_on(unbroken, losses(3, start), losses(3, start, ("model", "extra")))
