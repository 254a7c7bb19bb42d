"""A rank that is frozen, cut off or absent is named, and the job ends unless it returns."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from fsdp_convert.distributed import monitor
from fsdp_convert.storage.store import LocalStore
from tests.distributed.launcher import command
from tests.distributed.test_node_local import spread
from tests.training.assertions import assert_same_model
from tests.training.forking import REPOSITORY

WORDS = ["-o", "out", "--max-shard-size", "4KB", "--verify", "tensors"]


def impatient(warn, give_up, rank=None, fault=None):
    """Shorten the limits, and have one rank meet `fault` at its first read of a tensor for the output."""
    monitor.WARN_SECONDS, monitor.GIVE_UP_SECONDS = warn, give_up
    read_into, first_time = LocalStore.read_into, threading.Lock()

    def faulty(self, path, offset, buffers):
        is_writing = path.endswith(".distcp") and threading.current_thread() is not threading.main_thread()
        if is_writing and os.environ["RANK"] == str(rank) and first_time.acquire(blocking=False):
            fault()
        read_into(self, path, offset, buffers)

    LocalStore.read_into = faulty


def freeze(seconds, then="CONT"):
    subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -{then} {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    for _ in range(20):  # or the job would end before the return is noticed; one long sleep would pass while frozen
        time.sleep(0.1)


def test_a_suspended_rank_does_not_blame_the_others(monkeypatch):
    beats = monitor.Heartbeats([1, 2])
    monkeypatch.setattr(monitor.time, "monotonic", partial(next, iter(range(10**9, 10**10, 3600))))
    beats.tick()
    assert beats.silent_for(30) == []
    for count in range(20):
        beats.hear(1, count, "busy")
        beats.hear(2, 0, "frozen")
        beats.tick()
    assert beats.silent_for(30) == [2]
    assert beats.describe([2], 30).startswith("Rank 2 on frozen has been silent for 30 s")


def only_the_first_runs_the_command():
    impatient(0.5, 1.5)
    if os.environ["RANK"] != "0":
        sys.exit(0)


def test_ranks_that_never_start_the_command_are_named(tmp_path):
    first = command([tmp_path] * 3, "checkpoint", before=only_the_first_runs_the_command).ranks[0]
    first.refused("warning: Ranks 1-2 have not joined", "error: Ranks 1-2 have not joined", "unset RANK")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_is_named_and_ends_the_job(case, tmp_path, rank):
    before = partial(impatient, 3, 6, rank, partial(freeze, 14, "KILL"))
    job = command([tmp_path] * 3, *case("llama-full").arguments(), *WORDS, before=before)
    silence = f"Rank {rank} on {socket.gethostname()} has been silent"
    job.failed_once(f"warning: {silence} for 3 s", f"error: {silence} for 6 s")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_the_job_goes_on_when_a_frozen_rank_returns(case, tmp_path, rank):
    before = partial(impatient, 3, 60, rank, partial(freeze, 6))
    job = command([tmp_path] * 3, *case("llama-full").arguments(), *WORDS, before=before).succeeded()
    assert job.whole.stderr.count("has been silent") == job.whole.stderr.count("answer again") == 1
    assert_same_model(case("llama-full"), tmp_path / "out")


@pytest.mark.slow
def test_a_rank_that_waits_for_its_disk_is_not_silent(case, tmp_path):
    before = partial(impatient, 3, 6, 1, partial(time.sleep, 9))
    assert (
        command([tmp_path] * 2, *case("llama-full").arguments(), *WORDS, before=before).succeeded().whole.stderr == ""
    )


# Runs in a new network namespace, which is the first node, and joins a second one to it with a virtual cable.
TWO_NODES = """
unshare --net sleep 600 & second=$!
trap 'kill $second' EXIT
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add cable type veth peer name cable netns $second
on_second="nsenter --target $second --net"
up='ip link set lo up && ip address add $0/24 dev cable && ip link set cable up'
sh -c "$up" 192.0.2.1
$on_second sh -c "$up" 192.0.2.2
(cd node-1 && RANK=1 $on_second "$@" 2>../second.log) & rank=$!
(cd node-0 && RANK=0 "$@" 2>../first.log) || echo "first failed"
wait $rank || echo "second failed"
"""
CUT_WHILE_SERVING = """
import subprocess
from fsdp_convert.cli import main
from tests.distributed.test_silence import impatient
impatient(15, 25, 1, lambda: subprocess.run("ip link set cable down".split(), check=True))
main()
"""


@pytest.mark.slow
def test_a_cut_link_ends_the_job_on_both_nodes(case, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs util-linux and iproute2")
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], check=False).returncode:
        pytest.skip("needs network namespaces")
    first, _ = spread(case("llama-full"), tmp_path, 2)
    variables = os.environ | {
        "TORCHELASTIC_RUN_ID": "test",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "192.0.2.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "cable",
        "PYTHONPATH": str(REPOSITORY),
    }
    each_rank = [sys.executable, "-c", CUT_WHILE_SERVING, "run", "--raw", "-o", "out"]
    words = [*isolated, "sh", "-ec", TWO_NODES, "sh", *each_rank]
    ended = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=240, check=True)
    assert ended.stdout.splitlines() == ["first failed", "second failed"]
    for log, other in (("first.log", 1), ("second.log", 0)):
        assert f"error: Rank {other} on {socket.gethostname()} has been silent" in (tmp_path / log).read_text()
    assert not (first / "out").exists()
