"""`diff` says whether two models have the same weights, and where they differ."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from tests.publish.hub_server import running_hub
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.assertions import codes, note_text
from tests.training.synthetic import write_trainer_checkpoint


def test_the_changes_are_those_between_the_live_models(case, cli):
    saved = case("run-folder")
    words = ["diff", saved.checkpoint, saved.checkpoint, "--step", "12,4", "--base", saved.base, "--json"]
    (report,) = cli.inline(*words).succeeded().json_lines()
    first, second = saved.state(), saved.variant("step-4").state()
    assert {row["name"] for row in report["tensors"]} == first.keys()
    for row in report["tensors"]:
        difference = second[row["name"]] - first[row["name"]]
        assert row["relative_change"] == pytest.approx(float(difference.norm() / first[row["name"]].norm()), rel=1e-5)
        assert row["max_abs"] == float(difference.abs().max())
    before, after = (torch.cat([state[name].flatten() for name in first]) for state in (first, second))
    assert report["relative_change"] == pytest.approx(float((after - before).norm() / before.norm()), rel=1e-5)
    assert not report["identical"]


@pytest.mark.parametrize("name", ["llama-full", "mixtral", "qwen-tied"])
def test_a_checkpoint_equals_its_saved_model_with_no_base_given(case, name):
    report = fsdp_convert.diff(case(name).checkpoint, case(name).truth / "model")
    assert (report.identical, report.relative_change) == (True, 0)


def test_a_side_may_be_a_model_or_an_adapter_on_the_hub(case, cli, tmp_path):
    saved = case("neox-lora-train")
    with running_hub(tmp_path / "home") as hub:
        hub.add("org/base", saved.base), hub.add("org/tuned-step-5", saved.truth / "adapter")
        options = {"lora_alpha": saved.lora["lora_alpha"]}
        local = fsdp_convert.diff(saved.base, saved.checkpoint, **options)
        report = fsdp_convert.diff("org/base", saved.checkpoint, **options)
        assert (report.first.path, report.tensors) == ("org/base", local.tensors) and not report.identical
        assert fsdp_convert.diff(saved.checkpoint, "org/tuned-step-5", base="org/base", **options).identical
        cli.inline("diff", "org/base", "org/absent").refused("org/absent")


def test_an_adapter_is_compared_with_an_adapter_as_it_is_and_with_a_model_merged(case):
    saved = case("neox-lora-train")
    options = {"lora_alpha": saved.lora["lora_alpha"]}
    assert fsdp_convert.diff(saved.checkpoint, saved.truth / "adapter", base=saved.base, **options).identical
    assert fsdp_convert.diff(saved.checkpoint, saved.truth / "model", base=saved.base, **options).relative_change < 1e-6
    moved = [row.name for row in fsdp_convert.diff(saved.base, saved.checkpoint, **options).tensors if row.max_abs]
    assert moved == [f"gpt_neox.layers.{layer}.attention.query_key_value.weight" for layer in (0, 1)]


def test_adapters_without_a_base_show_their_alphas_and_cannot_be_merged(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, alpha in zip(folders, (8, 16)):
        folder.mkdir()
        save_file({"base_model.model.fc.lora_A.weight": torch.ones(2, 4)}, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": alpha}))
    assert "lora_alpha" in note_text(fsdp_convert.diff(*folders), "config-differs")
    with pytest.raises(fsdp_convert.ModelError, match="--base"):
        fsdp_convert.diff(*folders, merge=True)


def test_a_converted_folder_has_the_tensors_that_lie_outside_the_model(run, tmp_path):
    state = models.llama().state_dict() | {"v_head.weight": torch.ones(1, 16)}
    checkpoint = write_trainer_checkpoint(state, tmp_path / "checkpoint-1")
    fsdp_convert.convert(checkpoint, base=run.base, output=tmp_path / "out", verify="tensors")
    report = fsdp_convert.diff(checkpoint, tmp_path / "out")
    assert report.identical and "v_head.weight" in [row.name for row in report.tensors]


@pytest.mark.parametrize("has_base", [False, True])
def test_a_quantised_folder_is_compared_by_its_values(tmp_path, has_base):
    bench = Bench(tmp_path).publish(models.llama(hidden_size=128, intermediate_size=128, num_hidden_layers=1))
    bench.convert(bench.train(), quantize="fp8", verify="tensors")
    report = fsdp_convert.diff(bench.checkpoint, bench.output, base=bench.base if has_base else None)
    assert 0.001 < report.relative_change < 0.04 and not report.only_in_first + report.only_in_second


def test_rounding_is_told_from_training(run, tmp_path):
    fsdp_convert.convert(run.save(10), raw=True, dtype="bf16", output=tmp_path / "out")
    run.save(20)
    rounded, trained = (fsdp_convert.diff(run.path, tmp_path / "out", step=step) for step in (10, 20))
    assert not rounded.identical
    assert ["rounding-only" in codes(report) for report in (rounded, trained)] == [True, False]


def test_zeros_infinities_and_other_shapes_give_plain_json(cli, tmp_path):
    same = {"mask": torch.tensor([1.0, -math.inf, math.nan]), "empty": torch.ones(0), "flag": torch.tensor(True)}
    first = {"zero": torch.zeros(2), "nan": torch.ones(2), "tiny": torch.full((2,), 1e-30), "n": torch.tensor(2**40)}
    second = {"zero": torch.ones(2), "nan": torch.full((2,), math.nan), "tiny": 2 * first["tiny"], "n": first["n"] + 1}
    save_file(same | first | {"grown": torch.ones(2), "old": torch.ones(1)}, tmp_path / "a.safetensors")
    save_file(same | second | {"grown": torch.ones(3), "new": torch.ones(1)}, tmp_path / "b.safetensors")
    words = ["diff", "a.safetensors", "b.safetensors"]
    report = json.loads(cli.inline(*words, "--json").succeeded().stdout, parse_constant=pytest.fail)
    assert {row["name"]: (row["relative_change"], row["max_abs"]) for row in report["tensors"]} == {
        **dict.fromkeys(same, (0, 0)),
        "zero": (None, 1),
        "nan": (None, None),
        "tiny": (pytest.approx(1), float(first["tiny"][0])),
        "n": (pytest.approx(2**-40, abs=0), 1),
    }
    assert (report["only_in_first"], report["only_in_second"]) == (["old"], ["new"])
    assert report["reshaped"] == {"grown": [[2], [3]]}
    assert "grown" in cli.inline(*words).succeeded().stdout


def test_the_summary_shows_the_largest_change_and_what_did_not_move(cli, tmp_path):
    start = {f"layers.{layer}.{kind}": torch.ones(4) for layer in range(4) for kind in ("up", "norm")}
    write_trainer_checkpoint(start, tmp_path / "a")
    write_trainer_checkpoint(
        start | {"layers.1.up": torch.full((4,), 1.25), "layers.3.up": torch.ones(4) * 1.5}, tmp_path / "b"
    )
    summary = cli.inline("diff", "a", "b").succeeded().stdout
    assert summary.index("layers.3.up") < summary.index("50%") < summary.index("layers.1.up")
    assert "layers.*.norm" in summary


def test_a_corrupt_shard_is_an_error_and_not_a_difference(run, cli):
    first, second = run.save(10), run.save(20)
    shard = second / "pytorch_model_fsdp_0/__0_0.distcp"
    values = run.states[20]["lm_head.weight"][0].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(values, bytes(len(values))))
    cli.inline("diff", first, second).refused("__0_0.distcp")
