"""`inspect RUN` lists a run's steps, and `verify DIR` checks their outputs."""

import pytest

import fsdp_convert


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


def test_the_optimizers_size_is_that_of_its_files(case):
    run = case("run-folder").checkpoint
    sizes = [size_of(run / f"checkpoint-{step}/optimizer_0") for step in (4, 8, 12)]
    assert [row.optimizer_size for row in fsdp_convert.inspect(run).run] == sizes


def test_a_folder_of_outputs_is_checked_by_checksums_alone(run, cli, tmp_path):
    first, _ = run.save(10), run.save(20)
    fsdp_convert.convert_steps(run.path, step="all", raw=True, output=tmp_path / "out")
    assert cli.inline("verify", "out").succeeded().stdout.count("passed") == 2
    with pytest.raises(fsdp_convert.CheckpointError, match="checkpoint-10"):
        fsdp_convert.verify(tmp_path / "out", against=first)
    (tmp_path / "out/hf-checkpoint-20/model.safetensors").unlink()
    cli.inline("verify", "out").refused("hf-checkpoint-20", "model.safetensors")
