"""An error or a death on any rank ends the job with one message and no output."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import torch.distributed as dist

from fsdp_convert.distributed import monitor
from fsdp_convert.distributed.launch import run_on_rank_zero
from fsdp_convert.engine.reader import LazyReader
from fsdp_convert.errors import ConversionError
from fsdp_convert.storage.store import LocalStore
from tests.distributed.launcher import command, launch

WORDS = ["-o", "out", "--max-shard-size", "4KB"]


def while_writing(rank: int, fault) -> None:
    """One rank meets `fault` at its first band. The others have such slow disks that they must be told to stop."""
    read_into, read_data, is_writing = LocalStore.read_into, LazyReader.read_data, threading.Event()

    def start_writing(*arguments):
        is_writing.set()
        return read_data(*arguments)

    def faulty(self, path, offset, buffers):
        if path.endswith(".distcp") and is_writing.is_set():
            fault() if os.environ["RANK"] == str(rank) else time.sleep(0.2)
        read_into(self, path, offset, buffers)

    LocalStore.read_into, LazyReader.read_data = faulty, start_writing


def signal_self(number: int) -> None:
    os.kill(os.getpid(), number)
    time.sleep(0.5)


def break_down() -> None:
    raise MemoryError("none left")


die = partial(signal_self, signal.SIGKILL)


def fail(case, tmp_path, before, **how):
    job = command([tmp_path] * 3, *case("llama-full").arguments(), *WORDS, before=before, **how)
    assert not (tmp_path / "out").exists(), job.whole.stderr
    return job


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rank", [0, 2])
def test_an_error_is_told_once_with_its_rank(case, tmp_path, rank):
    job = fail(case, tmp_path, partial(while_writing, rank, break_down))
    job.whole.refused(f"Rank {rank} failed", "none left")
    assert [bool(result.stderr) for result in job.ranks] == [True, False, False]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rank", "how"),
    [(0, {}), (1, {}), (1, {"terminates": False}), (0, {"terminates": False, "keeps_store": False})],
    ids=["first", "another", "on another node", "with the store"],
)
def test_a_killed_rank_is_named(case, tmp_path, rank, how):
    fail(case, tmp_path, partial(while_writing, rank, die), **how).failed_once(f"Rank {rank} died")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_terminated_rank_ends_the_job(case, tmp_path, rank):
    before = partial(while_writing, rank, partial(signal_self, signal.SIGTERM))
    fail(case, tmp_path, before).failed_once(f"Rank {rank} was interrupted")


def die_while_the_first_works_alone(flag) -> None:
    from fsdp_convert.libraries.example_input import ExampleInput

    def endless(*_):
        flag.touch()
        time.sleep(600)

    def wait_and_die():
        while not flag.exists():
            time.sleep(0.02)
        flag.unlink()
        die()

    ExampleInput.run = endless
    if os.environ["RANK"] == "1":
        threading.Thread(target=wait_and_die).start()


def test_a_death_interrupts_the_first_ranks_own_work(case, tmp_path):
    before = partial(die_while_the_first_works_alone, tmp_path / "verifying")
    fail(case, tmp_path, before, terminates=False).failed_once("Rank 1 died")


def test_a_refusal_is_told_once(case, tmp_path):
    command([tmp_path] * 3, case("llama-full").checkpoint).failed_once("--base")


@pytest.mark.parametrize("words", [["--no-such-flag"], ["--merge", "--raw"]])
def test_wrong_usage_is_told_once(tmp_path, words):
    command([tmp_path] * 2, "checkpoint", *words).failed_once(words[0], status=2)


def fail_beside_a_collective(group) -> None:
    other = dist.new_group(backend="gloo")
    if group.rank == 1:
        break_down()
    dist.barrier(other)


def lead_a_stuck_task() -> None:
    monitor.GRACE_SECONDS = 0.5
    try:
        run_on_rank_zero("checkpoint", True, lambda group: group.run(fail_beside_a_collective))
    except ConversionError as error:
        print(error, flush=True)
    os._exit(0)


def test_a_rank_that_waits_for_a_failed_one_is_released(tmp_path):
    job = launch([tmp_path] * 2, lead_a_stuck_task).succeeded()
    assert all("Rank 1 failed with MemoryError" in rank.stdout for rank in job.ranks)
