"""From the path that a user gives to the checkpoint that is meant."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.checkpoint.checkpoint import choose_checkpoints
from fsdp_convert.checkpoint.steps import step_number
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import LocalStore, Place
from tests.checkpoint.reading import opened, read, texts, weights, write_step
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp

SHARDS = "pytorch_model_fsdp_0"


@pytest.fixture
def run(tmp_path):
    """Step 4 sorts last as text, and is the best."""
    for step in (2, 4, 10):
        write_step(tmp_path / "run", step, best_global_step=min(step, 4))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("checkpoint-500", 500),
        ("global_step_30", 30),
        ("epoch=1-step=250.ckpt", 250),
        ("ep2-ba40", 40),
        ("iter_0000100", 100),
        ("epoch_3", 3),
        ("1200", 1200),
        ("dist_epoch_2", 2),
        ("step-1.5k", 1500),
        ("checkpoint_2025-10-06_09-00-00.111111", None),
        ("ckpt-20251006-090000-step7", 7),
        ("sft_ep3", None),
        ("step30-tmp", None),
        ("mamba2", None),
        ("ckpt-70b", None),
        ("tmp-checkpoint-500", None),
        ("hf-checkpoint-500", None),
    ],
)
def test_a_step_is_read_from_a_name(name, number):
    assert step_number(name) == number


@pytest.mark.parametrize("part", ["", SHARDS, f"{SHARDS}/.metadata", f"{SHARDS}/__1_0.distcp", "trainer_state.json"])
def test_any_part_of_a_checkpoint_stands_for_it(run, part):
    assert opened(run / "checkpoint-4" / part)[0].name == "checkpoint-4"
    assert_same_tensors(read(run / "checkpoint-4" / part), weights(4))


def test_the_optimizers_folder_stands_for_its_checkpoint(run):
    write_dcp({"optimizer": {"state": weights(0)}}, run / "checkpoint-4" / "optimizer_0")
    assert_same_tensors(read(run / "checkpoint-4" / "optimizer_0"), weights(4))


@pytest.mark.parametrize(("step", "expected"), [(None, 10), ("last", 10), ("best", 4), (2, 2)])
def test_a_step_is_chosen_in_numeric_order(run, step, expected):
    assert_same_tensors(read(run, step=step), weights(expected))


def test_a_run_is_found_below_the_folder_that_was_given(run):
    assert_same_tensors(read(run.parent), weights(10))
    write_step(run.parent / "second", 1)
    with pytest.raises(CheckpointError, match="holds several"):
        read(run.parent)


def test_the_best_step_comes_from_the_latest_record(run):
    (run / "trainer_state.json").write_text('{"global_step": 2, "best_global_step": 2}')
    write_step(run, 12, best_model_checkpoint="/elsewhere/run/checkpoint-10/")
    assert opened(run, step="best")[0].step == 10


def test_a_step_that_cannot_be_found_is_refused_with_those_that_can(run, tmp_path):
    with pytest.raises(CheckpointError, match=r"no step 5\. Its steps are 2, 4, 10"):
        read(run, step=5)
    with pytest.raises(CheckpointError, match="metric_for_best_model"):
        read(write_step(tmp_path / "unjudged", 1).parent, step="best")


@pytest.mark.parametrize("lost", [f"{SHARDS}/.metadata", f"{SHARDS}/__2_0.distcp", SHARDS])
def test_an_unfinished_last_save_is_skipped_with_a_warning_unless_it_is_asked_for(run, tmp_path, lost):
    (run / "checkpoint-10" / lost).rename(tmp_path / "lost")
    checkpoint, notes = opened(run)
    assert checkpoint.step == 4
    assert "warning: skipped checkpoint-10" in texts(notes)
    with pytest.raises(CheckpointError, match="checkpoint-10"):
        opened(run, step=10)


def test_all_steps_are_converted_and_unfinished_saves_skipped(run, tmp_path):
    for step in (3, 12):
        (write_step(run, step) / SHARDS / ".metadata").unlink()
    reports = fsdp_convert.convert_steps(run, step="all", raw=True, output=tmp_path / "out")
    assert [(report.source.step, report.status) for report in reports] == [(step, "written") for step in (2, 4, 10)]
    assert all(f"skipped checkpoint-{step}" in texts(reports[-1].notes) for step in (3, 12))
    for step in (2, 4, 10):
        assert_same_tensors(tensors_on_disk(tmp_path / "out" / f"hf-checkpoint-{step}"), weights(step))


def test_one_failure_does_not_stop_the_rest_and_a_rerun_does_only_what_is_left(run, cli, tmp_path):
    shard = (run / "checkpoint-4" / SHARDS / "__1_0.distcp").rename(tmp_path / "shard")
    words = (run, "--step", "all", "--raw", "--json", "-o", "out", "--skip-existing")
    result = cli(*words).refused("checkpoint-4", "__1_0.distcp")
    assert [line["status"] for line in result.json_lines()] == ["written", "failed", "written"]
    shard.rename(run / "checkpoint-4" / SHARDS / "__1_0.distcp")
    assert [line["status"] for line in cli(*words).succeeded().json_lines()] == ["skipped", "written", "skipped"]


def test_what_else_lies_in_a_run_folder_is_not_taken_for_its_last_step(run):
    save_file(weights(99), run / "model.safetensors")
    shutil.copytree(run / "checkpoint-2", run / "checkpoint-10-merged")
    shutil.copytree(run / "checkpoint-2", run / "final")
    (run / "model.gguf").write_bytes(b"GGUF")
    assert_same_tensors(read(run), weights(10))
    assert all(name in texts(opened(run)[1]) for name in ("weights of its own", "checkpoint-10-merged", "final"))
    assert_same_tensors(read(run / "model.safetensors"), weights(99))


@pytest.mark.parametrize("name", ["model.pt", "model_7.pt", "ema.safetensors"])
def test_a_weights_file_of_another_name_stands_for_itself(run, name):
    file = run / "checkpoint-4" / name
    (save_file if name.endswith("safetensors") else torch.save)(weights(99), file)
    assert_same_tensors(read(file), weights(99))


def test_a_step_may_keep_its_shards_in_a_folder_of_any_name(tmp_path):
    for step in (9, 10):
        write_dcp({"model": weights(step)}, tmp_path / f"step{step}" / "model_and_optim")
    assert_same_tensors(read(tmp_path), weights(10))


def test_the_critic_is_never_taken_for_the_actor_in_silence(tmp_path):
    step = tmp_path / "global_step_5"
    for seed, role in enumerate(("actor", "critic")):
        (step / role).mkdir(parents=True)
        torch.save(weights(seed), step / role / "model_world_size_1_rank_0.pt")
    assert_same_tensors(read(step), weights(0))
    assert_same_tensors(read(step, select="critic"), weights(1))
    assert_same_tensors(read(step / "critic" / "model_world_size_1_rank_0.pt"), weights(1))
    shutil.rmtree(step / "actor")
    assert "warning:" in texts(opened(step)[1])


def test_a_damaged_trainer_state_does_not_cost_the_weights(run):
    (run / "checkpoint-10" / "trainer_state.json").write_text('{"global_st')
    checkpoint, notes = opened(run)
    assert (checkpoint.step, checkpoint.records.last_loss()) == (10, None)
    assert "trainer_state.json is damaged" in texts(notes)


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
def test_dates_and_epochs_are_put_in_the_order_of_training_and_none_is_dropped(tmp_path, names):
    run = write_named(tmp_path / "run", names)
    checkpoint, notes = opened(run)
    assert (checkpoint.name, notes) == (names[-1], [])
    assert [choice.checkpoint().name for choice in every_step(run)] == names


def every_step(run):
    return list(choose_checkpoints(Place(LocalStore(), str(run)), "all", None))


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_3", "step_500"],
        ["2025-10-07_step50", "2025-10-06_step100"],
        ["checkpoint_02-03-2025", "checkpoint_03-02-2025"],
        ["step-10-v1", "step-10"],
    ],
)
def test_names_that_leave_the_last_step_in_doubt_draw_a_warning(tmp_path, names):
    run = write_named(tmp_path / "run", names)
    assert f"warning: took {names[1]}, but the names do not show that it is later than {names[0]}" in texts(
        opened(run)[1]
    )
    assert [choice.name for choice in every_step(run)] == names


def test_a_number_that_several_epochs_share_is_refused_with_the_candidates(tmp_path):
    run = write_named(tmp_path / "run", ORDERS["steps within epochs"])
    assert opened(run, step=900)[0].name == "epoch_1_step_900"
    with pytest.raises(CheckpointError, match="epoch_1_step_100, epoch_2_step_100"):
        opened(run, step=100)


def test_a_dated_run_folder_is_not_taken_for_a_step(tmp_path):
    write_step(tmp_path / "2025-10-06" / "09-00-00", 4)
    assert opened(tmp_path)[0].name == "checkpoint-4"


def test_all_steps_include_unnumbered_checkpoints_but_no_links_or_exports(run):
    write_dcp(weights(), run / "final")
    (run / "latest").symlink_to("checkpoint-10")
    (run / "checkpoint-4-merged").mkdir()
    save_file(weights(), run / "checkpoint-4-merged" / "model.safetensors")
    assert {choice.name for choice in every_step(run)} == {"checkpoint-2", "checkpoint-4", "checkpoint-10", "final"}


@pytest.mark.parametrize(("name", "step", "warns"), [("final", 13, True), ("final", 10, False), ("best", 13, False)])
def test_a_final_save_that_may_be_later_than_the_last_step_is_a_warning(run, name, step, warns):
    write_step(run.parent, step).rename(run / name)
    assert (f"warning: took checkpoint-10, but {name} may be later" in texts(opened(run)[1])) == warns


def test_the_best_step_is_in_doubt_when_a_later_record_is_damaged(run):
    (write_step(run, 12) / SHARDS / ".metadata").unlink()
    assert not opened(run, step="best")[1]
    (run / "checkpoint-10" / "trainer_state.json").write_text('{"global_st')
    checkpoint, notes = opened(run, step="best")
    assert checkpoint.step == 4
    assert "warning: step 4 was the best up to step 4, but checkpoint-10 may be better" in texts(notes)


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("checkpoint-12.tar.gz", "Unpack it"),
        ("checkpoint-10/old.zip", "Unpack it"),
        ("checkpoint-12.dat", "checkpoint-2, checkpoint-4, checkpoint-10"),
        ("notes.txt", "checkpoint-2, checkpoint-4, checkpoint-10"),
        ("optimizer.pt", "checkpoint-2, checkpoint-4, checkpoint-10"),
    ],
)
def test_an_archive_or_unknown_file_never_stands_for_its_neighbours(run, file, advice):
    (run / file).write_bytes(b"data")
    with pytest.raises(CheckpointError, match=advice):
        opened(run / file)


def test_a_later_step_in_an_archive_is_named(run):
    for step in (10, 12):
        (run / f"checkpoint-{step}.tar.gz").write_bytes(b"data")
    checkpoint, notes = opened(run)
    assert checkpoint.step == 10
    assert ["checkpoint-12.tar.gz is an archive" in note.text for note in notes] == [True]
