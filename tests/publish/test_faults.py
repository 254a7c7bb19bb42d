"""Whole conversions that are killed, interrupted, run out of disk, or lose their checkpoint."""

import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import fsdp_convert
from fsdp_convert import pipeline
from fsdp_convert.engine.files import FileWriter
from fsdp_convert.errors import CheckpointError, OutputError
from fsdp_convert.publish import folder as folders
from tests.publish.faults import count_moments, in_own_process, signalled_at, snapshot
from tests.training.assertions import assert_same_model
from tests.training.synthetic import write_trainer_checkpoint

pytestmark = pytest.mark.slow


def convert(trained, output, **options):
    return fsdp_convert.convert(trained.checkpoint, base=trained.base, output=output, verify="tensors", **options)


def _kill_at_random_moments(trained, overwrite: bool) -> None:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    output, inputs = Path("parent/out"), snapshot(trained.folder)
    run = partial(convert, trained, output, overwrite=overwrite, max_shard_size="10kB")

    def reset() -> None:
        shutil.rmtree(output, ignore_errors=True)
        if overwrite:
            shutil.copytree(trained.base, output)

    reset()
    old, _ = snapshot(output), run()
    assert_same_model(trained, output)
    new, outcomes = snapshot(output), set()
    reset()
    last = count_moments(run) - 1
    for moment in [*random.Random(overwrite).sample(range(last), 25), last]:
        reset()
        assert signalled_at(moment, run)
        assert snapshot(output) in (old, new) and output.exists() == bool(snapshot(output)), moment
        outcomes.add(snapshot(output) == new)
        run(skip_existing=True)
        assert snapshot(output) == new and list(output.parent.iterdir()) == [output], moment
    assert outcomes == {False, True}, "no kill fell on one side of the rename"
    assert snapshot(trained.folder) == inputs


@pytest.mark.parametrize("overwrite", [False, True])
def test_after_sigkill_the_output_is_whole_or_as_before_and_the_next_run_tidies_up(case, tmp_path, overwrite):
    in_own_process(_kill_at_random_moments, case("llama-full"), overwrite, cwd=tmp_path)


def _signal_while_writing(number: int) -> None:
    def signal_and_skip(*_):
        os.kill(os.getpid(), number)
        time.sleep(0.2)  # for the main thread to notice

    signal.signal(signal.SIGINT, signal.default_int_handler)
    FileWriter.write = signal_and_skip


def _limit_file_size(size: int) -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        (partial(_signal_while_writing, signal.SIGINT), ""),
        (partial(_signal_while_writing, signal.SIGTERM), ""),
        (partial(_limit_file_size, 10_000), "File too large"),
    ],
    ids=["Ctrl-C", "SIGTERM", "no room"],
)
def test_a_run_that_cannot_finish_keeps_the_old_output(case, cli, tmp_path, fault, phrase):
    trained = case("llama-full")
    output = shutil.copytree(trained.base, tmp_path / "out")
    cli(*trained.arguments(), "-o", "out", "--overwrite", before=fault).refused(phrase)
    assert snapshot(output) == snapshot(trained.base) and list(tmp_path.iterdir()) == [output]


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", str(folder)]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("mounting is not allowed here")
    yield folder
    subprocess.run(["umount", "--lazy", str(folder)], check=True)


def test_a_mount_point_is_filled_and_keeps_its_model_when_the_disk_fills(case, small_disk, monkeypatch):
    trained = case("llama-full")
    for overwrite in (False, True):
        convert(trained, small_disk, overwrite=overwrite)
    assert_same_model(trained, small_disk)
    before = snapshot(small_disk)
    ballast = bytes(shutil.disk_usage(small_disk).free - 8192)
    monkeypatch.setattr(folders, "check_space", lambda *_: (small_disk / "ballast").write_bytes(ballast))
    with pytest.raises(OutputError, match="No space left"):
        convert(trained, small_disk, overwrite=True)
    assert snapshot(small_disk) == before | {"ballast": ballast}


def _once_before(monkeypatch, owner, name, action):
    call, is_first = getattr(owner, name), threading.Semaphore()

    def act_and_call(*args, **kwargs):
        monkeypatch.setattr(owner, name, call)
        if is_first.acquire(blocking=False):  # several threads may be here at once
            action()
        return call(*args, **kwargs)

    monkeypatch.setattr(owner, name, act_and_call)


def _rewrite(trained):
    write_trainer_checkpoint({name: -tensor for name, tensor in trained.state().items()}, trained.checkpoint)


def _truncate(trained):
    os.truncate(trained.shards / "__1_0.distcp", 0)


def _rotate(trained):
    shutil.rmtree(trained.checkpoint)


def _replace(trained):
    _rotate(trained)
    _rewrite(trained)


MOMENTS = {
    "planning": (pipeline, "wanted_skeleton"),
    "before writing": (pipeline, "write"),
    "writing": (FileWriter, "write"),
    "publishing": (pipeline, "make_record"),
}


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("change", [_rewrite, _truncate, _rotate, _replace])
def test_a_checkpoint_that_changes_gives_its_first_weights_or_an_error(case, tmp_path, monkeypatch, change, moment):
    trained = case("llama-full").copy(tmp_path)
    _once_before(monkeypatch, *MOMENTS[moment], partial(change, trained))
    try:
        convert(trained, tmp_path / "out")
    except CheckpointError as error:
        assert moment != "publishing" and trained.checkpoint.name in str(error)
        assert list(tmp_path.iterdir()) == [trained.folder]
    else:
        assert_same_model(trained, tmp_path / "out")
        options = {"base": trained.base, "output": tmp_path / "out", "verify": "tensors", "skip_existing": True}
        assert fsdp_convert.convert(case("llama-full").checkpoint, **options).status == "skipped"


def test_what_appears_at_the_destination_during_the_run_is_kept(case, tmp_path, monkeypatch):
    trained, output = case("llama-full"), tmp_path / "out"
    _once_before(monkeypatch, *MOMENTS["before writing"], partial(shutil.copytree, trained.base, output))
    with pytest.raises(OutputError, match="--overwrite"):
        convert(trained, output)
    assert snapshot(output) == snapshot(trained.base)


def test_a_second_command_is_refused_while_the_first_writes(case, cli, tmp_path, monkeypatch):
    trained = case("llama-full")
    words = (*trained.arguments(), "-o", "out", "--overwrite", "--dtype", "float16")
    _once_before(monkeypatch, *MOMENTS["before writing"], lambda: cli(*words).refused("out"))
    convert(trained, tmp_path / "out")
    assert_same_model(trained, tmp_path / "out")
