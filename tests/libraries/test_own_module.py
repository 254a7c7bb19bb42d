"""A user's own module around a backbone: converted in two parts, and resumed whole."""

import json

import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.libraries.training import moved, run_usage
from tests.skeleton.bench import IDS, Bench, bert
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, note_text
from tests.training.ranks import run_on_ranks


class Scorer(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = models.tied_llama().model, torch.nn.Linear(16, 2)
        self.register_buffer("scale", torch.tensor([1.0, 2.0]))

    def forward(self, input_ids):
        return {"loss": (self.head(self.backbone(input_ids).last_hidden_state) * self.scale - 1).square().mean()}


def test_the_printed_lines_put_the_module_together_again(tmp_path):
    bench, live = Bench(tmp_path).publish(models.tied_llama()), moved(Scorer())
    module = run_usage(bench.convert(live), YourModule=Scorer)["module"]
    assert_same_tensors(module.state_dict(), live.state_dict())


def test_two_heads_of_one_name_stay_two(tmp_path):
    bench, live = Bench(tmp_path).publish(models.tied_llama()), Scorer()
    live.backbone.head = torch.nn.Linear(16, 1)
    report = bench.convert(moved(live))
    assert {"extra/head.safetensors", "extra/backbone.safetensors"} <= report.files.keys()


@pytest.mark.parametrize("name", ["base_model", "my_base_model", "prompt_encoder"])
def test_a_wrapper_is_not_taken_for_peft_by_the_name_of_its_attribute(tmp_path, name):
    bench, wrapper = Bench(tmp_path).publish(models.tied_llama()), torch.nn.Module()
    wrapper.add_module(name, live := bench.train())
    wrapper.prompt_embeddings = torch.nn.Parameter(torch.ones(2, 16))
    assert bench.convert(wrapper).kind == "model"
    bench.assert_gives(live)


def test_a_class_that_only_the_names_suggest_is_an_assumption(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertModel))
    report = bench.convert(bench.train(tf.BertForSequenceClassification))
    assert "BertForSequenceClassification" in note_text(report, "class-assumed")
    assert "class-corrected" not in codes(report)


def arguments(folder, **more):
    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "weight_decay": 0.1}
    return tf.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **settings | more)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


DATASET = [{"input_ids": IDS[0]}] * 64


def _train_with_fsdp(folder):
    wrapping = {
        "version": 2,
        "state_dict_type": "SHARDED_STATE_DICT",
        "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
    }
    trainer = tf.Trainer(Scorer(), arguments(folder, fsdp=True, fsdp_config=wrapping), train_dataset=DATASET)
    trainer.train()
    return losses(trainer)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run_on_ranks(2, _train_with_fsdp, folder)[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("printed", [False, True], ids=["Trainer's own groups", "the printed lines"])
def test_one_process_continues_it_with_the_losses_of_the_uninterrupted_run(run, tmp_path, printed):
    report = fsdp_convert.prepare_resume(run[0], step=2, raw=True, output=tmp_path / "resume", strict=True)
    if printed:
        names = {"json": json, "args": arguments(tmp_path), "dataset": DATASET, "YourOptimizer": torch.optim.AdamW}
        trainer = run_usage(report, YourModule=Scorer, **names)["trainer"]
    else:
        trainer = tf.Trainer(Scorer(), arguments(tmp_path), train_dataset=DATASET)
        trainer.train(resume_from_checkpoint=report.output)
    assert losses(trainer) == pytest.approx(run[1], rel=1e-4)  # the last one depends on the optimizer's moments


def test_a_head_beside_a_model_that_lies_where_pefts_would_is_no_adapter(tmp_path):
    bench = Bench(tmp_path).publish(models.tied_llama())
    state = (live := bench.train()).state_dict() | {"value.weight": torch.ones(1, 16)}
    report = bench.convert({f"base_model.model.{name}": tensor for name, tensor in state.items()})
    assert "extra/value.safetensors" in report.files
    bench.assert_gives(live)
