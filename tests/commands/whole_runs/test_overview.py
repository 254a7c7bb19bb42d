"""`inspect RUN` lists a run's steps, and `verify DIR --against RUN` says which of them can go."""

import shutil

import pytest
from safetensors.torch import save_file

import fsdp_convert
from tests.training.synthetic import write_dcp


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_each_step_has_a_row(run, cli):
    folders = [run.save(step, best_global_step=10) for step in (10, 20, 30)]
    (folders[2] / "pytorch_model_fsdp_0/.metadata").unlink()
    rows = fsdp_convert.inspect(run.path).run
    assert [(row.step, row.complete, row.loss, row.best) for row in rows] == [
        (10, True, 10, True),
        (20, True, 5, False),
        (30, False, 100 / 30, False),
    ]
    assert [row.size for row in rows] == [*map(size_of, folders)]
    lines = [line.split() for line in cli.inline("inspect", "run").succeeded().stdout.splitlines()]
    assert (lines[1][-1], lines[3][1], lines[4][:3]) == ("best", "incomplete", ["total", "3", "steps"])
    assert fsdp_convert.inspect(folders[0]).run == []


def test_a_real_run_keeps_the_step_that_training_resumes_from(case, tmp_path):
    saved = case("run-folder")
    folders = [saved.checkpoint / f"checkpoint-{step}" for step in (4, 8, 12)]
    rows = fsdp_convert.inspect(saved.checkpoint).run
    assert [row.optimizer_size for row in rows] == [size_of(folder / "optimizer_0") for folder in folders]
    fsdp_convert.convert_steps(saved.checkpoint, step="all", base=saved.base, dtype="bf16", output=tmp_path)
    report = fsdp_convert.verify(tmp_path, against=saved.checkpoint, base=saved.base)
    assert [(step.step, step.reason) for step in report.keep] == [
        (12, "it is the latest step that training can resume from")
    ]
    assert [step.step for step in report.safe_to_delete] == [4, 8]
    assert report.safe_to_delete[0].loses == [
        "the optimizer's state, which resuming needs",
        "the weights' float32 precision",
    ]
    assert report.freed == size_of(folders[0]) + size_of(folders[1])


def test_only_steps_whose_whole_output_passes_are_safe_to_delete(run, cli, tmp_path):
    folders = {step: run.save(step) for step in (10, 20, 30, 40, 50, 60)}
    write_dcp({"model": run.states[10]}, folders[40] / "pytorch_model_fsdp_1")
    out = tmp_path / "out"
    fsdp_convert.convert_steps(run.path, step="all", base=run.base, output=out, verify="tensors")
    save_file(run.states[10], out / "hf-checkpoint-20/model.safetensors")
    shutil.rmtree(out / "hf-checkpoint-30")
    (out / "hf-checkpoint-50").rename(folders[50] / "export")
    (out / "hf-checkpoint-50").symlink_to(folders[50] / "export")
    shutil.rmtree(folders[60])
    words = ["verify", "out", "--against", "run", "--base", "base"]
    (report,) = cli.inline(*words, "--json").refused("hf-checkpoint-20 fails against checkpoint-20").json_lines()
    assert [step["step"] for step in report["safe_to_delete"]] == [10]
    reasons = {step["step"]: step["reason"] for step in report["keep"]}
    assert reasons.keys() == {20, 30, 40, 50}
    for step, phrase in ((20, "failed"), (30, "no output"), (40, "lacks model 1"), (50, "in it")):
        assert phrase in reasons[step]
    assert [check["name"] for check in report["outputs"][-1]["checks"]] == ["files"]
    last = cli.inline(*words, "--step", "10").succeeded().stdout.splitlines()[-2:]
    assert last[0].startswith("safe to delete   run/checkpoint-10")
    assert last[1].startswith("would free")
    assert all(folders[step].exists() for step in (10, 20, 30, 40, 50))


def test_a_folder_of_outputs_is_checked_by_checksums_alone(run, cli, tmp_path):
    first, _ = run.save(10), run.save(20)
    fsdp_convert.convert_steps(run.path, step="all", raw=True, output=tmp_path / "out")
    assert cli.inline("verify", "out").succeeded().stdout.count("passed") == 2
    with pytest.raises(fsdp_convert.CheckpointError, match="not a run folder"):
        fsdp_convert.verify(tmp_path / "out", against=first)
    (tmp_path / "out/hf-checkpoint-20/model.safetensors").unlink()
    cli.inline("verify", "out").refused("hf-checkpoint-20", "model.safetensors is missing")
