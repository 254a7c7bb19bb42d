"""Whole conversions of real checkpoints, compared with the model that was live when each was saved."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import fsdp_convert
from tests.checkpoint.reading import weights, write_step
from tests.lora.runs import Run, Scenario
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.catalog import MODEL_CASES


@pytest.mark.parametrize("name", MODEL_CASES)
def test_every_checkpoint_converts_to_the_live_model(case, cli, name):
    trained = case(name)
    result = cli.inline(*trained.arguments(), "-o", "out", "--dtype", "keep", "--json").succeeded()
    assert_same_model(trained, cli.cwd / "out")
    checks = {check["name"]: check["status"] for check in result.json_lines()[0]["checks"]}
    assert checks["forward"] == "passed"


def test_the_comparison_tells_the_base_from_the_trained_model(case):
    with pytest.raises(AssertionError):
        assert_same_model(case("llama-full"), case("llama-full").base)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["llama-full", "qwen-tied", "neox-full", "mixtral", "llava", "t5-added-tokens"])
def test_the_streamed_folder_equals_stock_loading_and_saving(case, tmp_path, name):
    trained = case(name)
    model = trained.untrained()
    dcp.load({"model": model.state_dict()}, checkpoint_id=trained.shards, no_dist=True)
    model.save_pretrained(tmp_path / "stock")
    fsdp_convert.convert(trained.checkpoint, base=trained.base, output=tmp_path / "ours", dtype="keep")
    assert_same_tensors(tensors_on_disk(tmp_path / "ours"), tensors_on_disk(tmp_path / "stock"))


def test_select_takes_the_averaged_weights(case, cli):
    trained = case("dcp-ema")
    planned = fsdp_convert.convert(trained.checkpoint, base=trained.base, output=cli.cwd / "out", dry_run=True)
    assert any(note.code == "other-models" and "ema" in note.text for note in planned.notes)
    cli.inline(*trained.arguments(), "--select", "ema", "-o", "out").succeeded()
    assert_same_model(trained.variant("ema"), cli.cwd / "out")
    cli.inline(*trained.arguments(), "--select", "swa").refused("--select swa", "ema")


def test_a_value_head_is_written_beside_the_model(case, tmp_path):
    trained = case("value-head")
    report = fsdp_convert.convert(trained.checkpoint, base=trained.base, output=tmp_path / "out")
    assert all(name.startswith("v_head.") for name in load_file(tmp_path / "out/extra/v_head.safetensors"))
    assert any(note.code == "extra-tensors" and "v_head" in note.text for note in report.notes)


def test_the_output_can_follow_the_checkpoint(cli, tmp_path):
    write_step(tmp_path / "converted", 1)  # a folder whose name is close to a command's
    write_step(tmp_path / "converted", 2)
    cli.inline("converted", "out", "--raw", "--step", "latest", "--dtype", "bf16").succeeded()
    assert torch.equal(tensors_on_disk(tmp_path / "out")["embed.weight"], weights(2)["embed.weight"].bfloat16())
    report = fsdp_convert.convert(
        tmp_path / "converted", output=tmp_path / "out", raw=True, dtype="bfloat16", skip_existing=True
    )
    assert report.status == "skipped"
    cli.inline("converted", "out", "-o", "other").refused("-o", status=2)


def test_options_that_cannot_apply_are_named_and_fail_nothing(case, tmp_path):
    saved, output = case("llama-full"), tmp_path / "out"
    reports = {
        "--adapter-name": fsdp_convert.convert(
            saved.checkpoint, raw=True, adapter_name="a", output=output, strict=True
        ),
        "--base, --lora-alpha": fsdp_convert.verify(output, base=saved.base, lora_alpha=8, strict=True),
        "--subfolder": fsdp_convert.verify(output, against=saved.checkpoint, subfolder="unet"),
        "--model-class": fsdp_convert.inspect(saved.checkpoint, model_class="LlamaModel"),
    }
    for flags, report in reports.items():
        assert any(note.code == "option-ignored" and flags in note.text for note in report.notes)
    with pytest.warns(UserWarning, match="--base-revision"):
        fsdp_convert.load_model(saved.checkpoint, base=saved.base, base_revision="main", strict=True)


def test_a_later_step_that_lacks_its_alpha_does_not_stop_the_rest(tmp_path):
    lora = Run(Scenario(), tmp_path)
    (tmp_path / "run").mkdir()
    for step in (1, 2, 3):
        lora.save(config=step != 2).rename(tmp_path / f"run/checkpoint-{step}")
    reports = fsdp_convert.convert_steps(tmp_path / "run", step="all", base=lora.base, output=tmp_path / "out")
    assert [report.status for report in reports] == ["written", "failed", "written"]
