"""A stage is its owner's until that is shown to be gone, also where locks do not reach from one node to the next."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest

import fsdp_convert
from fsdp_convert.errors import ModelError, OutputError
from fsdp_convert.options import ConvertOptions
from fsdp_convert.publish import owner
from fsdp_convert.publish.destination import Destination
from fsdp_convert.publish.staging import Stage
from tests.publish.faults import snapshot
from tests.publish.test_interrupted import SHARDS, convert, signal_after_three_shards
from tests.publish.test_staging import NEW, OLD, fill, held, publish, staged


@pytest.fixture(autouse=True)
def _local_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(owner, "HEARTBEAT_SECONDS", 0.05)


@contextmanager
def on_another_node():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        yield


@pytest.mark.parametrize("node", ["same", "another"])
def test_a_second_run_is_refused_while_the_owner_lives(tmp_path, node):
    with staged(tmp_path / "out") as (folder, commit):
        record = fill(folder, NEW)
        with pytest.raises(OutputError, match="out"):
            (on_another_node()(publish) if node == "another" else publish)(tmp_path / "out", OLD)
        assert (tmp_path / ".out.fsdp-convert/lock").exists()
        commit(record)
    assert held(tmp_path / "out") == NEW and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_second_run_is_refused_in_a_bucket(case, s3):
    url = f"s3://{s3.new_bucket()}/out"
    with Destination(url, ConvertOptions()).stage({}, "first") as stage:
        stage.write("config.json", b"{}")
        with on_another_node(), pytest.raises(OutputError, match=url):
            convert(case("llama-full"), url)
        assert stage.is_visible() and (stage.folder / "config.json").snapshot().read() == b"{}"


def test_a_suspended_process_keeps_its_stage_until_it_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            fill(
                tmp_path / ".out.fsdp-convert",
                {owner.new_marker().replace(f"-{os.getpid()}-", f"-{process.pid}-"): b"."},
            )
            with pytest.raises(OutputError, match="out"):
                publish(tmp_path / "out")
        finally:
            process.kill()
    publish(tmp_path / "out")
    assert held(tmp_path / "out") == NEW


def test_an_owner_that_was_silent_for_too_long_cannot_publish(tmp_path, monkeypatch):
    monkeypatch.setattr(Stage, "_beat", lambda _, stopping: stopping.wait())
    monkeypatch.setattr(owner, "SILENCE_SECONDS", 0.1)
    with pytest.raises(OutputError), staged(tmp_path / "out") as (folder, commit):
        record = fill(folder, NEW)
        with on_another_node():
            publish(tmp_path / "out", OLD)
        fill(folder, NEW)
        commit(record)
    assert held(tmp_path / "out") == OLD


def test_a_requeued_job_on_another_node_goes_on_and_a_refused_command_touches_nothing(case, cli, tmp_path, monkeypatch):
    trained, work = case("llama-full"), tmp_path / ".out.fsdp-convert"
    cli(
        *trained.arguments(),
        *SHARDS,
        "--threads",
        1,
        "-o",
        "out",
        before=partial(signal_after_three_shards, signal.SIGKILL),
    )
    left = sorted(work.rglob("*"))
    monkeypatch.setattr(owner, "SILENCE_SECONDS", 0.2)
    with on_another_node():
        with pytest.raises(ModelError, match="mistyped"):
            fsdp_convert.convert(trained.checkpoint, base=tmp_path / "mistyped", output=tmp_path / "out")
        assert left and sorted(work.rglob("*")) == left
        assert convert(trained, tmp_path / "out")
    convert(trained, tmp_path / "whole")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole") and not work.exists()
