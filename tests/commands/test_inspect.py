"""`inspect` says what a folder is, from its indexes alone."""

import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.tensors.stored import Stored
from tests.checkpoint.reading import weights, write_step
from tests.training import models
from tests.training.assertions import assert_same_adapter, assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp, write_trainer_checkpoint


def test_a_checkpoint_is_described_without_reading_its_tensors(case, cli, monkeypatch):
    saved = case("llama-full")
    state, moments = saved.state(), saved.optimizer_state()
    monkeypatch.setattr(Stored, "fill", None)
    (report,) = cli.inline("inspect", saved.checkpoint, "--json", "--tensors").succeeded().json_lines()
    assert report["complete"]
    assert (report["source"]["writer"], report["source"]["world_size"], report["source"]["step"]) == ("Trainer", 3, 2)
    assert report["dtypes"] == {"float32": sum(tensor.nbytes for tensor in state.values())}
    shapes = {name.removeprefix("model."): tensor["shape"] for name, tensor in report["tensors"].items()}
    assert shapes == {name: list(tensor.shape) for name, tensor in state.items()}
    assert report["optimizer"]["size"] == sum(tensor.nbytes for tensor in moments.values())
    assert sum(group["parameters"] for group in report["optimizer"]["groups"]) == len(state)


def test_tensors_are_listed_only_on_request(cli, tmp_path):
    write_step(tmp_path, 1)
    assert "embed.weight" not in cli.inline("inspect", ".").succeeded().stdout
    assert "embed.weight" in cli.inline("inspect", ".", "--tensors").stdout


@pytest.mark.parametrize("name", ["neox-lora-train", "verl-full"])
def test_no_slow_library_is_imported_without_a_base(case, name):
    script = "import sys, fsdp_convert; assert fsdp_convert.inspect(sys.argv[1]).complete; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, case(name).checkpoint], capture_output=True, check=True)
    assert not {b"torch", b"transformers", b"huggingface_hub", b"sqlite3"} & set(done.stdout.split())


def test_the_printed_command_converts_a_model(case, cli, tmp_path):
    saved = case("llama-full").copy(tmp_path / "my run's folder")
    (report,) = cli.inline("inspect", saved.checkpoint, "--base", saved.base, "--json").succeeded().json_lines()
    cli.inline(*shlex.split(report["command"])[1:]).succeeded()
    assert report["model_class"] == "LlamaForCausalLM"
    assert_same_model(saved, tmp_path / f"hf-{saved.checkpoint.name}")


def test_the_printed_command_marks_what_an_adapter_cannot_tell(case, cli, tmp_path):
    saved = case("neox-lora-train")
    report = fsdp_convert.inspect(saved.checkpoint)
    expected = {"name": saved.lora["adapter_name"], "ranks": [saved.lora["r"]], "lora_alpha": None}
    assert report.adapters == [expected | {"targets": ["query_key_value"]}]
    assert "is_trainable=True" in report.resuming[0]
    known = {"BASE_MODEL": saved.base, "ALPHA": saved.lora["lora_alpha"]}
    cli.inline(*(known.get(word, word) for word in shlex.split(report.command)[1:]), "-o", "out").succeeded()
    assert_same_adapter(saved, tmp_path / "out")


def test_the_printed_command_keeps_the_step_that_was_asked_for(cli, tmp_path):
    for step in (0, 5):
        write_step(tmp_path / "run", step)
    report = fsdp_convert.inspect(tmp_path / "run", step=0)
    assert report.steps == [0, 5]
    assert "base-unnamed" in [note.code for note in report.notes]
    cli.inline(*shlex.split(report.command.replace("--base BASE_MODEL", "--raw"))[1:]).succeeded()
    assert_same_tensors(tensors_on_disk(tmp_path / "hf-checkpoint-0"), weights(0))


def test_an_incomplete_checkpoint_gets_its_problem_and_no_command(cli, tmp_path):
    (write_step(tmp_path, 1) / "pytorch_model_fsdp_0" / "__1_0.distcp").unlink()
    (report,) = cli.inline("inspect", "checkpoint-1", "--json").refused().json_lines()
    assert "__1_0.distcp" in report["problem"]
    assert (report["complete"], report["command"]) == (False, None)


def test_what_differs_from_the_base_is_shown(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    grown = write_trainer_checkpoint(models.llama(vocab_size=80).state_dict(), tmp_path / "grown")
    notes = fsdp_convert.inspect(grown, base=tmp_path / "base").notes
    assert any(note.kind == "correction" and "vocab_size" in note.text for note in notes)
    other = write_trainer_checkpoint(models.llama(intermediate_size=8).state_dict(), tmp_path / "other")
    report = fsdp_convert.inspect(other, base=tmp_path / "base")
    assert report.complete and report.command is None
    assert "[16, 8]" in report.problem and "[16, 37]" in report.problem


def test_several_models_are_listed(tmp_path):
    assert fsdp_convert.inspect(write_dcp({"model": weights(), "ema": weights()}, tmp_path)).models == ["ema", "model"]


def test_absent_tied_aliases_explain_a_failing_resume(tmp_path):
    model = models.tied_llama()
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "saved").mkdir()
    save_file(dict(model.named_parameters()), tmp_path / "saved" / "model.safetensors")
    advice = "\n".join(fsdp_convert.inspect(tmp_path / "saved", base=tmp_path / "base").resuming)
    assert "lm_head.weight" in advice


def test_the_printed_resume_command_works(case, cli, tmp_path):
    saved = case("llama-full")
    advice = fsdp_convert.inspect(saved.checkpoint, base=saved.base).resuming
    assert "pytorch_model_fsdp.bin" in advice[0]
    cli.inline(*shlex.split(advice[-1].partition("fsdp-convert")[2])).succeeded()
    assert (tmp_path / "resume" / saved.checkpoint.name / "optimizer.pt").is_file()


@pytest.mark.parametrize(("rate", "shown"), [(None, {}), (torch.tensor(0.5), {"lr": 0.5})], ids=["none", "tensor"])
def test_a_learning_rate_need_not_be_a_number(tmp_path, rate, shown):
    torch.save({"state": {}, "param_groups": [{"params": [0], "lr": rate}]}, write_step(tmp_path, 1) / "optimizer.pt")
    assert fsdp_convert.inspect(tmp_path).optimizer["groups"] == [{"parameters": 1} | shown]


def test_a_damaged_optimizer_does_not_hide_a_whole_model(tmp_path):
    (write_step(tmp_path, 1) / "optimizer.pt").touch()
    report = fsdp_convert.inspect(tmp_path)
    assert report.complete and "optimizer.pt" in report.optimizer["problem"]
    assert report.resuming[-1].endswith("--weights-only")


def test_an_optimizer_with_a_huge_index_is_only_sized(case, monkeypatch):
    monkeypatch.setattr("fsdp_convert.commands.inspect._QUICK_INDEX_BYTES", 0)
    saved = case("llama-full")
    report = fsdp_convert.inspect(saved.checkpoint)
    assert report.optimizer["size"] == sum(file.stat().st_size for file in (saved.checkpoint / "optimizer_0").iterdir())
    assert "optimizer-unchecked" in [note.code for note in report.notes]


@pytest.mark.parametrize("name", ["qwen-tied", "llama-full"])
def test_tied_weights_are_counted_once(case, name):
    saved = case(name)
    assert fsdp_convert.inspect(saved.checkpoint).parameters == saved.load(saved.truth / "model").num_parameters()
