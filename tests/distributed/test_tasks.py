"""What each rank is sent for a task, and what the first rank gets back."""

import os
import time

from fsdp_convert.distributed.group import Group
from fsdp_convert.distributed.launch import run_on_rank_zero
from tests.distributed.launcher import launch

RECEIVED = []


def _receive(name):
    RECEIVED.append(name)
    return Part(name)


class Part:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return _receive, (self.name,)


def take(group, part, suffix):
    return part.name + suffix, RECEIVED


def scatter_parts():
    return run_on_rank_zero("run", True, lambda group: group.scatter(take, [Part(name) for name in "abc"], "!"))[0]


def test_a_rank_is_sent_only_its_own_part(tmp_path):
    results = launch([tmp_path] * 3, scatter_parts).succeeded().values[0]
    assert results == [("a!", []), ("b!", ["b"]), ("c!", ["c"])]
    assert Group().scatter(take, [Part("a")], "!") == results[:1]


def write_some(group):
    group.add_progress(10**group.rank)


def count_progress(group):
    group.run(write_some)
    total, deadline = 0, time.monotonic() + 30
    while total < 111 and time.monotonic() < deadline:
        total += group.take_progress()
        time.sleep(0.01)
    return total


def lead_twice():
    return [run_on_rank_zero(os.curdir, True, count_progress)[0] for _ in range(2)]


def test_the_first_rank_counts_the_progress_of_all_in_each_job(tmp_path):
    assert launch([tmp_path] * 3, lead_twice).succeeded().values == [[111, 111]] * 3
