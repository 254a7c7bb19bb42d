"""A run that was saved on three ranks goes on elsewhere, by the printed Python, as if it had never stopped."""

import pytest
import torch
from safetensors.torch import load_file

import fsdp_convert
from tests.resume import runs
from tests.training import loop, models
from tests.training.assertions import assert_same_tensors
from tests.training.ranks import RankFailed, run_on_ranks
from tests.training.recipes.trainer import make_trainer
from tests.training.versions import needs
from tests.training.witness import gathered

pytestmark = pytest.mark.slow
TOLERANCE = 2e-5
FULL = "FULL_STATE_DICT"
RUNS = [runs.TRAINER_FULL, runs.TRAINER_LORA, runs.ACCELERATE_FULL, runs.ACCELERATE_LORA]


def named(recipe):
    return recipe.name


def prepare(saved, folder, **options):
    alpha = saved.lora and saved.lora["lora_alpha"]
    return fsdp_convert.prepare_resume(
        saved.checkpoint, base=saved.base, lora_alpha=alpha, output=folder / "out", **options
    )


def finish(lines, folder):
    return runs.alone(runs.finish, lines, cwd=folder)


def on_two_ranks(function, *args, cwd):
    return run_on_ranks(2, function, *args, cwd=cwd, env=runs.ON_CPU)[0]


def trained(state):
    """The module that `modules_to_save` replaces can be random, and never runs."""
    return {name: tensor for name, tensor in state.items() if ".original_module." not in name}


@pytest.mark.parametrize("recipe", [*RUNS, runs.TRAINER_CLASSIFIER, runs.TRAINER_TOKENS], ids=named)
def test_one_process_reaches_the_uninterrupted_weights(case, recipe, tmp_path):
    weights = finish(prepare(case(recipe), tmp_path).usage, tmp_path)
    assert_same_tensors(trained(weights), trained(case(recipe).state()), tolerance=TOLERANCE)


@pytest.mark.parametrize("recipe", RUNS, ids=named)
def test_two_fsdp_ranks_reach_the_uninterrupted_weights(case, recipe, tmp_path):
    weights = on_two_ranks(runs.finish, prepare(case(recipe), tmp_path, target="fsdp").usage, FULL, cwd=tmp_path)
    assert_same_tensors(weights, case(recipe).state(), tolerance=TOLERANCE)


@pytest.mark.parametrize("recipe", [*RUNS, runs.TRAINER_TOKENS], ids=named)
def test_two_ranks_reach_them_from_dcp(case, recipe, tmp_path):
    saved = case(recipe)
    report = prepare(saved, tmp_path, target="dcp")
    weights = on_two_ranks(runs.finish, report.usage, "SHARDED_STATE_DICT", cwd=tmp_path)
    assert_same_tensors(trained(weights), trained(saved.state()), tolerance=TOLERANCE)


@needs("transformers", "5.27", "5.17 cannot load any optimizer on several CPU ranks")
def test_two_ddp_ranks_reach_the_uninterrupted_weights(case, tmp_path):
    saved = case(runs.TRAINER_FULL)
    weights = on_two_ranks(runs.finish, prepare(saved, tmp_path).usage, cwd=tmp_path)
    assert_same_tensors(weights, saved.state(), tolerance=TOLERANCE)


@needs("accelerate", "1.16", "1.15 cannot wrap LLaVA without a list of its layers")
def test_fsdp_continues_a_model_whose_unused_parameters_have_no_state(case, tmp_path):
    saved = case(runs.TRAINER_VISION)
    weights = on_two_ranks(runs.finish, prepare(saved, tmp_path, target="fsdp").usage, FULL, cwd=tmp_path)
    assert_same_tensors(weights, saved.state(), tolerance=10 * TOLERANCE)


@pytest.mark.parametrize("recipe", RUNS, ids=named)
def test_a_fresh_optimizer_does_not_reach_them(case, recipe, tmp_path):
    weights = finish(prepare(case(recipe), tmp_path, weights_only=True).usage, tmp_path)
    assert max((weights[name] - tensor).abs().max() for name, tensor in case(recipe).state().items()) > 100 * TOLERANCE


def _resume_as_full_state_dict(checkpoint):
    make_trainer(models.tied_llama(), FULL, max_steps=runs.END).train(resume_from_checkpoint=str(checkpoint))


def test_the_missing_fsdp_bin_is_reproduced_and_cured(case, tmp_path):
    saved = case(runs.TRAINER_FULL)
    with pytest.raises(RankFailed, match=r"No such file or directory: .*pytorch_model_fsdp\.bin"):
        on_two_ranks(_resume_as_full_state_dict, saved.checkpoint, cwd=tmp_path)
    on_two_ranks(_resume_as_full_state_dict, prepare(saved, tmp_path, target="fsdp").output, cwd=tmp_path)


def _save_without_fsdp():
    accelerator, model = runs.make_accelerator(None), models.deberta()
    model.save_pretrained("base")
    _, optimizer = accelerator.prepare(model, loop.adamw(model))
    loop.train(model, optimizer)
    accelerator.save_state("step_2")
    return gathered(model.state_dict())


def _load_state(folder):
    accelerator, model = runs.make_accelerator(None), models.deberta()
    accelerator.prepare(model, loop.adamw(model))
    accelerator.load_state(folder)
    return gathered(model.state_dict())


def test_the_missing_tied_key_is_reproduced_and_cured(tmp_path):
    live = runs.alone(_save_without_fsdp, cwd=tmp_path)
    # Older versions of accelerate load the file in just this way.
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: .*"cls\.predictions\.decoder\.weight"'):
        models.deberta().load_state_dict(load_file(tmp_path / "step_2/model.safetensors"))

    fsdp_convert.prepare_resume(tmp_path / "step_2", base=tmp_path / "base", output=tmp_path / "out")

    models.deberta().load_state_dict(torch.load(tmp_path / "out/pytorch_model.bin"))
    assert_same_tensors(runs.alone(_load_state, "out", cwd=tmp_path), live)


def test_the_group_size_error_is_reproduced_and_cured_by_is_trainable(case, tmp_path):
    saved = case(runs.TRAINER_LORA)
    lines = prepare(saved, tmp_path).usage
    assert "is_trainable=True" in fsdp_convert.inspect(saved.checkpoint).resuming[0]
    # A script that builds its own optimizer does so before Trainer can make the adapter trainable again.
    own_optimizer = "trainer.create_optimizer()"
    frozen = [line.replace(", is_trainable=True", "") for line in lines]
    with pytest.raises(RankFailed, match="parameter group that doesn't match the size of optimizer's group"):
        finish([*frozen[:-1], own_optimizer, frozen[-1]], tmp_path)
    assert_same_tensors(finish([*lines[:-1], own_optimizer, lines[-1]], tmp_path), saved.state(), tolerance=TOLERANCE)


def test_the_summary_says_what_is_lost_and_how_to_keep_the_batch(case, cli, tmp_path):
    saved = case(runs.TRAINER_FULL)
    summary = cli("prepare-resume", *saved.arguments()).succeeded().stdout
    assert (tmp_path / "resume/checkpoint-2/optimizer.pt").is_file()
    for phrase in ("random state", "order of the data", "devices x batch size = 3", "'resume/checkpoint-2'"):
        assert phrase in summary
