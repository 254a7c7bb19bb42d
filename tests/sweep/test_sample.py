"""A seeded sample of the sweep."""

import random

import pytest

from tests.sweep import trial
from tests.sweep.tiny import class_names
from tests.sweep.trial import run_trial


@pytest.mark.parametrize("name", random.Random(0).sample(class_names(), 8))
def test_a_sampled_class_converts_to_what_save_pretrained_writes(tmp_path, name):
    outcome = run_trial(name, tmp_path)
    if outcome.status == "not built":
        pytest.skip(outcome.detail)
    assert outcome.status == "same", outcome.detail
    assert "forward" not in outcome.checks_not_run


def test_the_trial_notices_an_output_that_is_not_the_trained_model(tmp_path, monkeypatch):
    write = trial.write_trainer_checkpoint
    swapped = {"model.layers.0.mlp.up_proj.weight": "model.layers.1.mlp.up_proj.weight"}

    def write_swapped(state, *args, **options):
        return write({name: state[swapped.get(name, name)] for name in state}, *args, **options)

    monkeypatch.setattr(trial, "write_trainer_checkpoint", write_swapped)
    assert "layers.0.mlp.up_proj" in run_trial("LlamaForCausalLM", tmp_path).detail
