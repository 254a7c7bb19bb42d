"""From the path that a user gives to the checkpoint that is meant."""

import itertools
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.checkpoint.reading import weights, write_step
from tests.training.assertions import assert_same_tensors, codes, note_text, tensors_on_disk
from tests.training.synthetic import write_dcp

SHARDS = "pytorch_model_fsdp_0"


@pytest.fixture
def run(tmp_path):
    """Step 4 sorts last as text, and is the best."""
    for step in (2, 4, 10):
        write_step(tmp_path / "run", step, best_global_step=min(step, 4))
    return tmp_path / "run"


@pytest.fixture
def converts(tmp_path_factory):
    """Convert a path, check that this gives `weights(seed)`, and return the report."""
    outputs = (tmp_path_factory.mktemp("converted") / "out" for _ in itertools.count())

    def convert(path, seed, **options):
        report = fsdp_convert.convert(path, raw=True, output=(output := next(outputs)), **options)
        assert_same_tensors(tensors_on_disk(output), weights(seed))
        return report

    return convert


def every_step(run):
    reports = fsdp_convert.convert_steps(run, step="all", raw=True, dry_run=True, output=run.parent / "all")
    return [report.source.name for report in reports]


def test_steps_are_read_from_names(tmp_path):
    numbers = {
        "checkpoint-500": 500,
        "global_step_30": 30,
        "epoch=1-step=250.ckpt": 250,
        "ep2-ba40": 40,
        "iter_0000100": 100,
        "epoch_3": 3,
        "1200": 1200,
        "dist_epoch_2": 2,
        "step-1.5k": 1500,
        "checkpoint_2025-10-06_09-00-00.111111": None,
        "ckpt-20251006-090000-step7": 7,
        "eid_2025-04-18__10-20-30_9f-seen_steps_8-seen_tokens_64-target_steps_2000-target_tokens_9": 8,
    }
    for name in [*numbers, "sft_ep3", "step30-tmp", "mamba2", "ckpt-70b", "tmp-checkpoint-500", "hf-checkpoint-500"]:
        (tmp_path / name).mkdir()
    assert {row.name: row.step for row in fsdp_convert.inspect(tmp_path).run} == numbers


@pytest.mark.parametrize("part", ["", SHARDS, f"{SHARDS}/__1_0.distcp", "optimizer_0", "trainer_state.json"])
def test_any_part_of_a_checkpoint_stands_for_it(run, converts, part):
    write_dcp({"optimizer": {"state": weights(0)}}, run / "checkpoint-4" / "optimizer_0")
    assert converts(run / "checkpoint-4" / part, 4).source.name == "checkpoint-4"


@pytest.mark.parametrize(("step", "expected"), [(None, 10), ("last", 10), ("best", 4), (2, 2)])
def test_a_step_is_chosen_in_numeric_order(run, converts, step, expected):
    converts(run, expected, step=step)


def test_a_run_is_found_below_the_folder_that_was_given(run, converts):
    converts(run.parent, 10)
    write_step(run.parent / "second" / "deeper", 1)
    with pytest.raises(CheckpointError, match=r"run, .*second/deeper"):
        converts(run.parent, 10)


def test_the_best_step_comes_from_the_latest_record(run, converts):
    (run / "trainer_state.json").write_text('{"global_step": 2, "best_global_step": 2}')
    write_step(run, 12, best_model_checkpoint="/elsewhere/run/checkpoint-10/")
    converts(run, 10, step="best")


def test_a_step_that_cannot_be_found_is_refused_with_those_that_can(run, converts, tmp_path):
    with pytest.raises(CheckpointError, match="2, 4, 10"):
        converts(run, 5, step=5)
    with pytest.raises(CheckpointError, match="metric_for_best_model"):
        converts(write_step(tmp_path / "unjudged", 1).parent, 1, step="best")


@pytest.mark.parametrize("lost", [f"{SHARDS}/.metadata", f"{SHARDS}/__2_0.distcp", SHARDS])
def test_an_unfinished_last_save_is_skipped_with_a_warning_unless_it_is_asked_for(run, converts, tmp_path, lost):
    (run / "checkpoint-10" / lost).rename(tmp_path / "lost")
    assert "checkpoint-10" in note_text(converts(run, 4), "step-skipped")
    with pytest.raises(CheckpointError, match="checkpoint-10"):
        converts(run, 10, step=10)


@pytest.mark.parametrize(
    ("unfinished", "finished"),
    [
        ({"checkpoint-10/checkpoint-is-incomplete.txt": "in progress"}, {}),
        ({"checkpoint-10/.incomplete": ""}, {}),
        (
            {"checkpoint-4/CHECKPOINT_COMPLETE": "", "checkpoint-10/metadata.json": "{}"},
            {"checkpoint-10/CHECKPOINT_COMPLETE": ""},
        ),
        ({"latest_checkpointed_iteration.txt": "4"}, {"latest_checkpointed_iteration.txt": "10\n"}),
    ],
    ids=["Trainer", "NeMo Automodel", "LLaMA-Factory", "verl"],
)
def test_a_save_that_its_trainer_has_not_finished_is_taken_only_by_its_path(tmp_path, converts, unfinished, finished):
    run = write_named(tmp_path / "run", ["checkpoint-4/model", "checkpoint-10/model"])
    for name, text in unfinished.items():
        (run / name).write_text(text)
    assert codes(converts(run, 0), "warning") == {"step-skipped"}
    assert [row.complete for row in fsdp_convert.inspect(run).run] == [True, False]
    assert every_step(run) == ["checkpoint-4"]
    with pytest.raises(CheckpointError, match="checkpoint-10"):
        converts(run, 1, step=10)
    converts(run / "checkpoint-10", 1)

    for name in [] if finished else unfinished:
        (run / name).unlink()
    for name, text in finished.items():
        (run / name).write_text(text)
    assert codes(converts(run, 1), "warning") == set()


def test_a_marker_that_the_run_never_writes_is_not_missed(tmp_path, converts):
    run = write_named(tmp_path / "run", ["checkpoint-4/model", "checkpoint-10/model"])
    for step in run.iterdir():
        (step / "metadata.json").write_text("{}")  # a script's own, which makes the step look like LLaMA-Factory's
    converts(run, 1, strict=True)
    converts(run / "checkpoint-4", 0, strict=True)
    (run / "checkpoint-4" / "CHECKPOINT_COMPLETE").touch()
    assert not fsdp_convert.inspect(run / "checkpoint-10").complete


@pytest.mark.parametrize(
    ("latest", "finished"),
    [("epoch_2_step_100", 2), ("epoch_1_step_900", 1), ("epoch_2", 3), ("global_step50", 3)],
)
def test_only_the_steps_after_the_one_that_latest_names_are_unfinished(tmp_path, latest, finished):
    names = ["epoch_1_step_900", "epoch_2_step_100", "epoch_2_step_900"]
    (write_named(tmp_path, names) / "latest").write_text(latest)
    assert [row.name for row in fsdp_convert.inspect(tmp_path).run if row.complete] == names[:finished]


def test_a_marked_step_that_is_named_by_its_path_is_called_unfinished(run, converts):
    (run / "checkpoint-10" / ".incomplete").touch()
    assert codes(converts(run / "checkpoint-10", 10), "warning") == {"save-unfinished"}
    assert not fsdp_convert.inspect(run / "checkpoint-10").complete


def test_a_step_that_was_copied_without_trainer_state_is_sound(run, converts):
    (run / "checkpoint-10" / "trainer_state.json").unlink()
    converts(run, 10, strict=True)


def test_the_run_folder_is_not_listed_again_for_each_step(run, monkeypatch):
    def listings():
        listed.clear()
        fsdp_convert.inspect(run)
        every_step(run)
        return listed.count(str(run))

    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    few = listings()
    for step in range(20, 25):
        write_step(run, step)
    assert listings() == few > 0


def test_all_steps_are_converted_and_unfinished_saves_skipped(run, tmp_path):
    for step in (3, 12):
        (write_step(run, step) / SHARDS / ".metadata").unlink()
    reports = fsdp_convert.convert_steps(run, step="all", raw=True, output=tmp_path / "out")
    assert [(report.source.step, report.status) for report in reports] == [(step, "written") for step in (2, 4, 10)]
    assert all(f"checkpoint-{step}" in note_text(reports[-1], "step-skipped") for step in (3, 12))
    for step in (2, 4, 10):
        assert_same_tensors(tensors_on_disk(tmp_path / "out" / f"hf-checkpoint-{step}"), weights(step))


def test_one_failure_does_not_stop_the_rest_and_a_rerun_does_only_what_is_left(run, cli, tmp_path):
    shard = (run / "checkpoint-4" / SHARDS / "__1_0.distcp").rename(tmp_path / "shard")
    words = (run, "--step", "all", "--raw", "--json", "-o", "out", "--skip-existing")
    result = cli.inline(*words).refused("checkpoint-4", "__1_0.distcp")
    assert [line["status"] for line in result.json_lines()] == ["written", "failed", "written"]
    shard.rename(run / "checkpoint-4" / SHARDS / "__1_0.distcp")
    assert [line["status"] for line in cli.inline(*words).succeeded().json_lines()] == ["skipped", "written", "skipped"]


def test_what_else_lies_in_a_run_folder_is_not_taken_for_its_last_step(run, converts):
    save_file(weights(99), run / "model.safetensors")
    shutil.copytree(run / "checkpoint-2", run / "checkpoint-10-merged")
    shutil.copytree(run / "checkpoint-2", run / "final")
    (run / "model.gguf").write_bytes(b"GGUF")
    assert codes(converts(run, 10), "warning") == {"run-has-weights", "last-step-unclear"}
    converts(run / "model.safetensors", 99)


@pytest.mark.parametrize("name", ["model.pt", "model_7.pt", "ema.safetensors"])
def test_a_weights_file_of_another_name_stands_for_itself(run, name, converts):
    file = run / "checkpoint-4" / name
    (save_file if name.endswith("safetensors") else torch.save)(weights(99), file)
    converts(file, 99)


def test_a_step_may_keep_its_shards_in_a_folder_of_any_name(tmp_path, converts):
    for step in (9, 10):
        write_dcp({"model": weights(step)}, tmp_path / f"step{step}" / "model_and_optim")
    converts(tmp_path, 10)


def test_the_critic_is_never_taken_for_the_actor_in_silence(tmp_path, converts):
    step = tmp_path / "global_step_5"
    for seed, role in enumerate(("actor", "critic")):
        (step / role).mkdir(parents=True)
        torch.save(weights(seed), step / role / "model_world_size_1_rank_0.pt")
    converts(step, 0)
    converts(step, 1, select="critic")
    converts(step / "critic" / "model_world_size_1_rank_0.pt", 1)
    shutil.rmtree(step / "actor")
    assert codes(converts(step, 1), "warning") == {"no-main-model"}


def test_a_damaged_trainer_state_does_not_cost_the_weights(run, converts):
    (run / "checkpoint-10" / "trainer_state.json").write_text('{"global_st')
    report = converts(run, 10)
    assert report.source.step == 10
    assert note_text(report, "trainer-state-damaged")


def test_a_shard_folder_that_was_copied_out_alone_converts_beside_itself(run, cli, tmp_path):
    (run / "checkpoint-4" / SHARDS).rename(tmp_path / SHARDS)
    cli.inline(SHARDS, "--raw", "-o", "out").succeeded()
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), weights(4))


ORDERS = {
    "Ray's dates": ["checkpoint_2025-10-06_09-00-00.111111", "checkpoint_2025-10-06_15-30-00.222222"],
    "compact dates": ["ckpt-20251006-235959", "ckpt-20251007-000001", "ckpt-20260101-000000"],
    "bare dates": ["2025-10-06T09:00", "2025-11-01T08:00"],
    "dates that end in the year": ["checkpoint_30-09-2025", "checkpoint_13-10-2025"],
    "steps within epochs": ["epoch_1_step_100", "epoch_1_step_900", "epoch_2_step_100", "epoch_10_step_50"],
    "the step before the epoch": ["step900-epoch1", "step100-epoch2"],
    "parts of epochs": ["checkpoint-epoch-0.5", "checkpoint-epoch-1", "checkpoint-epoch-1.5"],
}


def write_named(run, names):
    for seed, name in enumerate(names):
        write_dcp(weights(seed), run / name)
    return run


@pytest.mark.parametrize("names", ORDERS.values(), ids=ORDERS)
def test_dates_and_epochs_are_put_in_the_order_of_training_and_none_is_dropped(tmp_path, names, converts):
    run = write_named(tmp_path / "run", names)
    assert codes(converts(run, len(names) - 1), "warning") == set()
    assert every_step(run) == names


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_3", "step_500"],
        ["2025-10-07_step50", "2025-10-06_step100"],
        ["checkpoint_02-03-2025", "checkpoint_03-02-2025"],
        ["step-10-v1", "step-10"],
    ],
)
def test_names_that_leave_the_last_step_in_doubt_draw_a_warning(tmp_path, names, converts):
    run = write_named(tmp_path / "run", names)
    assert names[0] in note_text(converts(run, 1), "last-step-unclear")
    assert every_step(run) == names


def test_a_number_that_several_epochs_share_is_refused_with_the_candidates(tmp_path, converts):
    run = write_named(tmp_path / "run", ORDERS["steps within epochs"])
    converts(run, 1, step=900)
    with pytest.raises(CheckpointError, match="epoch_1_step_100, epoch_2_step_100"):
        converts(run, 0, step=100)


def test_a_dated_run_folder_is_not_taken_for_a_step(tmp_path, converts):
    write_step(tmp_path / "2025-10-06" / "09-00-00", 4)
    converts(tmp_path, 4)


def test_all_steps_include_unnumbered_checkpoints_but_no_links_or_exports(run):
    write_dcp(weights(), run / "final")
    (run / "latest").symlink_to("checkpoint-10")
    (run / "checkpoint-4-merged").mkdir()
    save_file(weights(), run / "checkpoint-4-merged" / "model.safetensors")
    assert set(every_step(run)) == {"checkpoint-2", "checkpoint-4", "checkpoint-10", "final"}


@pytest.mark.parametrize(("name", "step", "warns"), [("final", 13, True), ("final", 10, False), ("best", 13, False)])
def test_a_final_save_that_may_be_later_than_the_last_step_is_a_warning(run, name, step, warns, converts):
    write_step(run.parent, step).rename(run / name)
    assert (name in note_text(converts(run, 10), "last-step-unclear")) == warns


def test_the_best_step_is_in_doubt_when_a_later_record_is_damaged(run, converts):
    (write_step(run, 12) / SHARDS / ".metadata").unlink()
    assert codes(converts(run, 4, step="best"), "warning") == set()
    (run / "checkpoint-10" / "trainer_state.json").write_text('{"global_st')
    assert "checkpoint-10" in note_text(converts(run, 4, step="best"), "best-step-stale")


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("checkpoint-12.tar.gz", "checkpoint-12.tar.gz"),
        ("checkpoint-10/old.zip", "old.zip"),
        ("checkpoint-12.dat", "checkpoint-2, checkpoint-4, checkpoint-10"),
        ("notes.txt", "checkpoint-2, checkpoint-4, checkpoint-10"),
        ("optimizer.pt", "checkpoint-2, checkpoint-4, checkpoint-10"),
    ],
)
def test_an_archive_or_unknown_file_never_stands_for_its_neighbours(run, file, named, converts):
    (run / file).write_bytes(b"data")
    with pytest.raises(CheckpointError, match=named):
        converts(run / file, 10)


def test_a_later_step_in_an_archive_is_named(run, converts):
    for step in (10, 12):
        (run / f"checkpoint-{step}.tar.gz").write_bytes(b"data")
    report = converts(run, 10)
    assert codes(report, "warning") == {"step-skipped"}
    assert "checkpoint-12.tar.gz" in note_text(report, "step-skipped")
