"""`--config`, and the files that ship in `configs/`."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import fsdp_convert
from fsdp_convert.cli.commands import commands
from tests.publish.hub_server import running_hub
from tests.training import loop
from tests.training.assertions import assert_same_adapter, assert_same_model, tensors_on_disk
from tests.training.recipe import Recipe
from tests.training.starting import pretrained
from tests.training.witness import Witness

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def planned(cli, case, tmp_path):
    """The report of a dry run with this text as its config."""

    def run(text, *flags, name="llama-full", encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return (
            cli(*case(name).arguments(), *flags, "--config", "job.yaml", "--dry-run", "--json").succeeded().json_lines()
        )

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_any_editor_sets_options_and_flags_win(planned, encoding):
    [report] = planned("# job\r\ndtype: float16\r\nOutput: 0123\r\nbase: wrong\r\nlora_alpha:\r\n", encoding=encoding)
    assert (report["dtype"], report["output"]) == ("float16", "0123")


def test_values_that_look_like_numbers_stay_text(tmp_path):
    (config := tmp_path / "job.yaml").write_text("base-revision: 1.10\nbranch: no\nselect: 01\n")
    found = commands.commands["convert"].make_context("convert", ["ckpt", "--config", str(config)]).params
    assert (found["base_revision"], found["branch"], found["select"]) == ("1.10", "no", "01")


def test_a_flag_turns_off_the_switch_that_it_excludes(planned):
    assert planned("merge: yes", "--peft", name="neox-lora-train")[0]["kind"] == "adapter"


def test_steps_may_be_a_list(planned):
    assert [report["source"]["step"] for report in planned("step: [8, 4]", name="run-folder")] == [4, 8]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("base: b\ndtpye: keep", "'dtype'"),
        ("for: fsdp", "prepare-resume"),
        ("lora-alpha: 1\nlora_alpha: 2", "lora-alpha"),
        ("dtype: keep\ndtype: auto", "dtype"),
        ("dtype: int4", "'int4'"),
        ("merge: perhaps", "'perhaps'"),
        ("base: [a, b]", "base:"),
        ("- base", "option: value"),
        ("base: 'b", "line 1"),
        ("base: {a: b}", "base:"),
        ("[base]: b", "option: value"),
        pytest.param("base: " + "[" * 5000, "option: value", id="deep"),
        pytest.param("# " + "long " * 50_000, "200.0 kB", id="long"),
    ],
)
def test_a_mistake_names_the_file_and_the_option(cli, tmp_path, text, phrase):
    (tmp_path / "job.yaml").write_text(text)
    cli("ckpt", "--config", "job.yaml").refused("job.yaml", phrase, status=2)


@pytest.mark.parametrize(
    ("config", "name"),
    [("full-model", "llama-full"), ("archive", "llama-full"), ("lora-merge", "neox-lora-train")],
)
def test_the_shipped_configs_write_the_trained_model(cli, case, tmp_path, config, name):
    cli(*case(name).arguments(), "--config", CONFIGS / f"{config}.yaml").succeeded()
    assert_same_model(case(name), tmp_path / "hf-checkpoint-2", tolerance=1e-5)


def test_the_adapter_config_writes_the_adapter(cli, case, tmp_path):
    cli(*case("neox-lora-train").arguments(), "--config", CONFIGS / "lora-adapter.yaml").succeeded()
    assert_same_adapter(case("neox-lora-train"), tmp_path / "hf-checkpoint-2")


def test_the_every_step_config_converts_each_step_once(cli, case, tmp_path):
    words = [*case("run-folder").arguments(), "--config", CONFIGS / "every-step.yaml", "--json"]
    for status in ("written", "skipped"):
        assert [report["status"] for report in cli(*words).succeeded().json_lines()] == [status] * 3
    assert tensors_on_disk(tmp_path / "converted/hf-checkpoint-8")["lm_head.weight"].dtype == torch.bfloat16


def test_the_resume_config_prepares_for_trainer(cli, case, tmp_path):
    cli("prepare-resume", *case("llama-full").arguments(), "--config", CONFIGS / "resume.yaml").succeeded()
    assert (tmp_path / "resume/checkpoint-2/optimizer.pt").is_file()


def test_the_publish_config_pushes_a_private_repo(cli, case, tmp_path):
    with running_hub(tmp_path / "home") as hub:
        words = [*case("llama-full").arguments(), "--push-to-hub", "alice/tuned"]
        cli.inline(*words, "--config", CONFIGS / "publish.yaml").succeeded()
        assert hub.repos["alice/tuned"].private
        assert "model.safetensors" in hub.repos["alice/tuned"].files()


def _train_as_accelerate_launches():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils.launch import prepare_multi_gpu_env

    words = ["--config_file", str(CONFIGS / "accelerate-fsdp.yaml"), "train.py"]
    arguments, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
    with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):  # these ranks need no port
        os.environ.update(prepare_multi_gpu_env(arguments))
    witness, accelerator = Witness(pretrained()), Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin())
    loop.train(*accelerator.prepare(witness.model, loop.adamw(witness.model)))
    accelerator.save_state("step_2")
    witness.record(live_logits=False)
    return witness.facts("step_2")


def test_the_accelerate_config_saves_shards_that_convert(case, tmp_path):
    saved = case(Recipe("accelerate-config", _train_as_accelerate_launches))
    report = fsdp_convert.convert(saved.checkpoint, base=saved.base, output=tmp_path / "out")
    assert (report.source.format, report.source.world_size, report.source.dtype) == ("DCP", 3, "float32")
    assert_same_model(saved, tmp_path / "out")
