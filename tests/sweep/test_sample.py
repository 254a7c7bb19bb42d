"""A seeded sample of the sweep."""

import random

from tests.sweep import trial
from tests.sweep.tiny import class_names
from tests.sweep.trial import run_trial


def test_sampled_classes_convert_to_what_save_pretrained_writes(tmp_path_factory):
    names = random.Random(0).sample(class_names(), 8)
    outcomes = {name: run_trial(name, tmp_path_factory.mktemp(name)) for name in names}
    built = {name: outcome for name, outcome in outcomes.items() if outcome.status != "not built"}
    assert len(built) >= 5, "too few of the sampled classes can be built to prove anything"
    assert {name: outcome.detail for name, outcome in built.items() if outcome.status != "same"} == {}
    assert [name for name, outcome in built.items() if "forward" in outcome.checks_not_run] == []


def test_the_trial_notices_an_output_that_is_not_the_trained_model(tmp_path, monkeypatch):
    write = trial.write_trainer_checkpoint
    swapped = {"model.layers.0.mlp.up_proj.weight": "model.layers.1.mlp.up_proj.weight"}

    def write_swapped(state, *args, **options):
        return write({name: state[swapped.get(name, name)] for name in state}, *args, **options)

    monkeypatch.setattr(trial, "write_trainer_checkpoint", write_swapped)
    assert "layers.0.mlp.up_proj" in run_trial("LlamaForCausalLM", tmp_path).detail
