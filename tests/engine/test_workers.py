import threading

import pytest
import torch

from fsdp_convert.distributed.group import Group, Stopped
from fsdp_convert.engine import workers
from fsdp_convert.engine.workers import Job, run_jobs


def jobs_of(count, read, size=1, is_small=False):
    return (Job(size, lambda number=number: read(number) or (lambda: None), is_small) for number in range(count))


def running_at_once(count, threads, **kind):
    """For each of `count` jobs, how many were running as it ended."""
    running, most = [], []

    def read(number):
        running.append(number)
        threading.Event().wait(0.01)
        most.append(len(running))
        running.remove(number)

    run_jobs(jobs_of(count, read, **kind), Group(), threads)
    return most


def test_every_job_runs_once_and_torch_keeps_its_threads():
    done, before = [], torch.get_num_threads()
    run_jobs(jobs_of(500, done.append), Group(), None)
    assert sorted(done) == list(range(500))
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("is_small", [False, True])
def test_threads_multiply_while_reads_wait(is_small):
    together = threading.Barrier(16)

    def read(_):
        together.wait(60)

    run_jobs(jobs_of(16, read, is_small=is_small), Group(), None)
    assert not together.broken


def test_small_jobs_run_one_at_a_time_while_no_read_waits(monkeypatch):
    monkeypatch.setattr(workers, "_SAMPLE_SECONDS", 600)
    assert running_at_once(20, None, is_small=True) == [1] * 20


def test_a_given_number_of_threads_is_kept():
    seen = set()
    run_jobs(jobs_of(12, lambda _: seen.add(threading.get_ident()) or threading.Event().wait(0.1)), Group(), 3)
    assert len(seen) == 3


def test_large_jobs_are_not_in_flight_together():
    assert running_at_once(10, 8, size=1 << 30) == [1] * 10


def test_the_first_failure_stops_the_rest():
    done = []

    def read(number):
        if number == 3:
            raise ValueError("band 3")
        done.append(number)

    with pytest.raises(ValueError, match="band 3"):
        run_jobs(jobs_of(100, read), Group(), 1)
    assert done == [0, 1, 2]


def test_a_stopping_group_runs_nothing_more():
    group, done = Group(), []
    group.stopping.set()
    with pytest.raises(Stopped):
        run_jobs(jobs_of(5, done.append), group, 2)
    assert not done
