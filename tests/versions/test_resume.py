"""A run goes on under the installed libraries, by the printed Python."""

import accelerate
import pytest
import torch
import transformers as tf

from tests.resume.live import Live
from tests.training import loop, models
from tests.training.assertions import assert_same_tensors
from tests.training.batches import training_dataset
from tests.versions.checks import assert_all_passed

pytestmark = pytest.mark.slow


def trainer_adamw(model):
    decayed = tf.Trainer.get_decay_parameter_names(None, model)
    groups = [[p for name, p in model.named_parameters() if (name in decayed) == wanted] for wanted in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def moments(model, optimizer):
    return {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters() if p in optimizer.state}


class Started(Exception):
    """Ends `Trainer.train` once it has loaded everything."""


class StopAtStart(tf.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        raise Started


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("build", [models.tied_qwen2, models.mixtral, models.llava])
def test_trainer_loads_the_weights_and_moments(tmp_path, build):
    live = Live.trained(tmp_path, trainer_adamw, build).save_sharded()
    torch.save(
        torch.optim.lr_scheduler.LambdaLR(live.optimizer, lambda _: 1).state_dict(), live.checkpoint / "scheduler.pt"
    )
    report = live.prepare("trainer")
    assert_all_passed(report)
    args = tf.TrainingArguments(str(tmp_path / "run"), use_cpu=True, max_steps=4, report_to="none", disable_tqdm=True)
    names = {"transformers": tf, "args": args, "dataset": training_dataset(live.model)}
    *setup, start = report.usage
    exec("\n".join(setup), names)
    names["trainer"].add_callback(StopAtStart())
    with pytest.raises(Started):
        exec(start, names)
    assert_same_tensors(names["model"].state_dict(), live.model.state_dict())
    assert_same_tensors(moments(names["model"], names["trainer"].optimizer), moments(live.model, live.optimizer))


def test_accelerate_loads_the_weights_and_moments(tmp_path):
    live = Live.trained(tmp_path, loop.adamw, models.tied_qwen2).save_sharded()
    names = {"transformers": tf, "accelerator": accelerate.Accelerator(cpu=True), "YourOptimizer": torch.optim.AdamW}
    exec("\n".join(live.prepare("accelerate").usage), names)
    assert_same_tensors(names["model"].state_dict(), live.model.state_dict())
    assert_same_tensors(moments(names["model"], names["optimizer"]), moments(live.model, live.optimizer))


def test_the_printed_line_for_dcp_builds_a_model_that_the_shards_fill(tmp_path):
    live = Live.trained(tmp_path, loop.adamw, models.tied_qwen2).save_sharded()
    names = {"transformers": tf, "torch": torch}
    exec("\n".join(live.prepare("dcp", weights_only=True).usage), names)
    assert_same_tensors(names["model"].state_dict(), live.model.state_dict())


def test_the_printed_line_for_fsdp_builds_the_trained_model(tmp_path):
    live = Live.trained(tmp_path, loop.adamw, models.tied_qwen2).save_sharded()
    names = {"transformers": tf, "torch": torch}
    exec(next(line for line in live.prepare("fsdp").usage if line.startswith("model = ")), names)
    assert_same_tensors(names["model"].state_dict(), live.model.state_dict())
