"""`average` writes the weighted mean of checkpoints."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdp_convert
from tests.training import models
from tests.training.assertions import assert_same_tensors, note_text, tensors_on_disk
from tests.training.ranks import run_on_ranks
from tests.training.recipe import Recipe
from tests.training.recipes.trainer import with_trainer
from tests.training.starting import pretrained, with_lora
from tests.training.synthetic import write_dcp


def mean(states, weights=None):
    weights = weights or [1] * len(states)
    return {name: sum(w * s[name] for s, w in zip(states, weights)) / sum(weights) for name in states[0]}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)


def test_a_real_run_gives_the_mean_of_its_live_models(case, cli, tmp_path):
    saved = case("run-folder")
    (report,) = cli.inline("average", *saved.arguments(), "--step", "all", "--json").succeeded().json_lines()
    states = [saved.variant("step-4").state(), saved.variant("step-8").state(), saved.state()]
    assert_same_tensors(tensors_on_disk(tmp_path / "hf-average"), mean(states))
    record = json.loads((tmp_path / "hf-average/conversion.json").read_text())
    assert [(source["step"], source["weight"]) for source in record["sources"]] == [(4, 1 / 3), (8, 1 / 3), (12, 1 / 3)]
    assert record["source"]["step"] == report["source"]["step"] == 12


def test_weights_follow_the_order_given_across_world_sizes(run, tmp_path):
    for step, world_size in ((10, 2), (20, 3), (30, 5)):
        run.save(step, world_size=world_size)
    report = fsdp_convert.average(run.path, step="30,10,20", weights="3,1,0", base=run.base, output=tmp_path / "out")
    assert ([source.step for source in report.sources], report.weights) == ([10, 30], [0.25, 0.75])
    assert_close(tensors_on_disk(tmp_path / "out"), mean([run.states[10], run.states[30]], [1, 3]))


def test_the_last_steps_pass_over_a_save_in_progress(run, tmp_path):
    folders = [run.save(step) for step in (10, 20, 30, 40, 50)]
    (folders[-2] / "pytorch_model_fsdp_0/.metadata").unlink()
    (folders[-1] / "checkpoint-is-incomplete.txt").touch()
    report = fsdp_convert.average(run.path, last=2, raw=True, output=tmp_path / "out")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), mean([run.states[20], run.states[30]]))
    assert any("checkpoint-40" in note.text for note in report.notes if note.kind == "warning")
    with pytest.raises(fsdp_convert.CheckpointError, match="--last"):
        fsdp_convert.average(run.path, last=4, raw=True, output=tmp_path / "more")


def write_states(folder, *states):
    return [write_dcp({"model": state}, folder / f"step-{number}") for number, state in enumerate(states, 1)]


def test_sixteen_bit_weights_are_summed_in_float32_and_rounded_once(tmp_path):
    states = [{"w": torch.randn(50, 7, generator=torch.manual_seed(seed)).bfloat16()} for seed in range(5)]
    fsdp_convert.average(write_states(tmp_path, *states), raw=True, output=tmp_path / "out")
    once = mean([{"w": state["w"].float()} for state in states])["w"].bfloat16()
    assert not torch.equal(once, mean(states)["w"])
    assert torch.equal(tensors_on_disk(tmp_path / "out")["w"], once)


def test_frozen_weights_stay_exact_and_integers_come_from_the_last_step(tmp_path):
    same = {"frozen": torch.randn(40, 9), "ids": torch.arange(5)}
    first, second = write_states(tmp_path, same | {"count": torch.tensor(10)}, same | {"count": torch.tensor(25)})
    report = fsdp_convert.average([second, first], weights=[3, 7], raw=True, output=tmp_path / "out")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), same | {"count": torch.tensor(25)})
    assert "count" in note_text(report, "integers-not-averaged")


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"w": torch.ones(4, 3)}, r"\bw\b.*\[4, 3\]"),
        ({"w": torch.ones(3, 3), "b": torch.ones(3)}, r"\bb\b"),
        ({"w": torch.ones(3, 3, dtype=torch.int8)}, r"\bw\b.*int8"),
        ({"w": torch.ones(3, 3), "w.lora_a.weight": torch.ones(1, 3)}, "--merge"),
    ],
)
def test_different_models_are_refused_by_name(tmp_path, other, named):
    paths = write_states(tmp_path, {"w": torch.zeros(3, 3)}, other)
    with pytest.raises(fsdp_convert.ModelError, match=f"step-2.*{named}"):
        fsdp_convert.average(paths, raw=True, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_quantised_weights_are_not_taken_for_counters(tmp_path):
    states = [{"layer.weight": torch.full((3, 3), value, dtype=torch.int8)} for value in (1, 3)]
    with pytest.raises(fsdp_convert.ModelError, match=r"layer\.weight"):
        fsdp_convert.average(write_states(tmp_path, *states), raw=True, output=tmp_path / "out")


def test_equal_shapes_under_different_configs_are_refused(run, tmp_path):
    for step, epsilon in ((10, 1e-6), (20, 1e-2)):
        models.llama(rms_norm_eps=epsilon).config.save_pretrained(run.save(step))
    with pytest.raises(fsdp_convert.ModelError, match="rms_norm_eps"):
        fsdp_convert.average(run.path, step="all", output=tmp_path / "out")


def test_tied_weights_stay_tied(tmp_path):
    states = []
    for seed in (1, 2):
        (model := models.randomized(models.tied_llama(), seed)).save_pretrained(tmp_path / f"model{seed}")
        states.append(load_file(tmp_path / f"model{seed}/model.safetensors"))
    fsdp_convert.average([tmp_path / "model1", tmp_path / "model2"], output=tmp_path / "out")
    assert model.config.tie_word_embeddings
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), mean(states))


def _lora():
    return with_lora(pretrained())


LORA_RUN = Recipe("lora-run", partial(with_trainer, _lora, checkpoint="run", output_dir="run", max_steps=4))


def test_adapters_are_averaged_only_as_merged_weights(case, cli, tmp_path):
    saved = case(LORA_RUN)
    words = ["average", *saved.arguments(), "--step", "all"]
    cli.inline(*words).refused("--merge")
    cli.inline(*words, "--merge", "--verify", "full").succeeded()
    merges = [tensors_on_disk(step.truth / "model") for step in (saved.variant("step-2"), saved)]
    assert_close(tensors_on_disk(tmp_path / "hf-average"), mean(merges))
    cli.inline("average", saved.base, *saved.arguments(), "--merge", "-o", "halfway").succeeded()
    assert_close(tensors_on_disk(tmp_path / "halfway"), mean([tensors_on_disk(saved.base), merges[1]]))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], "--step"),
        (["--step", "all", "--weights", "1,2,3"], "--weights"),
        (["--step", "all", "--weights", "1,-1"], "--weights"),
        (["--step", "all", "--weights", "1,nan"], "--weights"),
        (["--step", "all", "--last", "2"], "--last"),
    ],
)
def test_wrong_usage_is_explained(run, cli, words, named):
    run.save(10), run.save(20)
    cli.inline("average", "run", "--raw", *words).refused(named, status=2)


def test_only_the_same_average_is_up_to_date(run, tmp_path):
    run.save(10), run.save(20)
    options = {"raw": True, "output": tmp_path / "out", "skip_existing": True}
    statuses = [fsdp_convert.average(run.path, step="all", weights=w, **options).status for w in ("1,1", "2,2")]
    assert statuses == ["written", "skipped"]
    with pytest.raises(fsdp_convert.OutputError):
        fsdp_convert.average(run.path, step="all", weights="1,2", **options)
    with pytest.raises(fsdp_convert.OutputError):
        fsdp_convert.convert(run.path, **options)


def test_an_average_is_verified_against_all_its_steps(run, tmp_path):
    first, _, output = run.save(10), run.save(20), tmp_path / "out"
    fsdp_convert.average(run.path, step="all", weights="1,3", base=run.base, output=output)
    report = fsdp_convert.verify(output, against=run.path, base=run.base)
    assert any("weights" in loss for loss in report.only_in_checkpoint)
    save_file(run.states[20], output / "model.safetensors")
    with pytest.raises(fsdp_convert.VerificationError, match="embed_tokens"):
        fsdp_convert.verify(output, against=run.path, base=run.base)
    shutil.rmtree(first)
    with pytest.raises(fsdp_convert.VerificationError, match="checkpoint-10"):
        fsdp_convert.verify(output, against=run.path, base=run.base)


def _average_together(paths, output):
    return fsdp_convert.average(paths, raw=True, output=output, max_shard_size="5kB", distributed=True).status


def test_ranks_share_the_work(run, tmp_path):
    paths = [run.save(10), run.save(20)]
    assert run_on_ranks(2, _average_together, paths, tmp_path / "out") == ["written"] * 2
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), mean([run.states[10], run.states[20]]))


def test_the_shipped_config_weights_the_last_three_steps(run, cli, tmp_path):
    states = [run.save(step) and run.states[step] for step in (10, 20, 30, 40)]
    words = ["average", "run", "--base", "base", "--config", Path(__file__).parents[3] / "configs/average.yaml"]
    cli.inline(*words).succeeded()
    assert_close(tensors_on_disk(tmp_path / "averaged"), mean(states[1:], [1, 2, 3]))
    cli.inline(*words, "--step", "10,20,30", "--overwrite").succeeded()
    assert_close(tensors_on_disk(tmp_path / "averaged"), mean(states[:3], [1, 2, 3]))
