"""`watch` under torchrun, on nodes that each save their own shards."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from tests.checks.outputs import edit_json
from tests.distributed.launcher import command
from tests.distributed.test_node_local import spread
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.slow


def train_then_signal(numbers):
    """Save a step once the first output exists. After the step's output, each rank gets its signal, if it has one."""

    def wait_for(name):
        while not Path("../node-0/out", name).exists():
            time.sleep(0.05)

    def train():
        wait_for("hf-checkpoint-4")
        Path("checkpoint-12").rename("run/checkpoint-12")
        wait_for("hf-checkpoint-12")
        time.sleep(1)
        if number := numbers[int(os.environ["RANK"])]:
            os.kill(os.getpid(), number)

    threading.Thread(target=train, daemon=True).start()


@pytest.fixture
def watch(case, tmp_path):
    def run(*numbers):
        nodes = spread(case("run-folder"), tmp_path, 2)
        for node in nodes:
            for name in ("checkpoint-8", "checkpoint-12"):
                (node / "run" / name).rename(node / name)
        for state in tmp_path.glob("*/checkpoint-12/trainer_state.json"):  # or `watch` would end by itself
            edit_json(state, max_steps=100, stateful_callbacks={})
        words = ["watch", "run", "--base", "base", "-o", "out", "--verify", "tensors"]
        job = command(nodes, *words, before=partial(train_then_signal, numbers), terminates=False)
        assert_same_model(case("run-folder"), nodes[0] / "out/hf-checkpoint-12")
        return job

    return run


@pytest.mark.parametrize("numbers", [(signal.SIGTERM, signal.SIGTERM), (None, signal.SIGTERM)], ids=["all", "one"])
def test_a_later_step_is_converted_and_sigterm_is_no_error(watch, numbers):
    job = watch(*numbers)
    assert job.ranks[0].status == 0
    assert "error" not in job.whole.stderr.lower()


def test_a_rank_that_dies_between_steps_is_an_error(watch):
    watch(None, signal.SIGKILL).failed_once("Rank 1 died")
