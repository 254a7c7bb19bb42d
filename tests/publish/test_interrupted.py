"""A run that is cut short leaves its finished shards to the next."""

import itertools
import os
import signal
from functools import partial

import pytest

import fsdp_convert
from fsdp_convert.publish.staging import Stage
from tests.distributed.launcher import command
from tests.publish.faults import snapshot

SHARDS = ("--max-shard-size", "10kB")


def signal_after_three_shards(number: int) -> None:
    mark, count = Stage.mark_finished, itertools.count(1)

    def mark_and_signal(*arguments):
        mark(*arguments)
        if next(count) == 3:
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    Stage.mark_finished = mark_and_signal


@pytest.fixture
def trained(case, tmp_path):
    return case("llama-full").copy(tmp_path)


def interrupt(cli, trained, number, output="out"):
    before = partial(signal_after_three_shards, number)
    return cli(*trained.arguments(), *SHARDS, "--threads", 1, "-o", output, before=before)


def convert(trained, output, **options):
    report = fsdp_convert.convert(
        trained.checkpoint, base=trained.base, output=output, max_shard_size="10kB", **options
    )
    return "shards-reused" in {note.code for note in report.notes}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_run_writes_only_the_rest_and_gives_the_same_bytes(cli, trained, tmp_path, number):
    interrupt(cli, trained, number)
    receipts = sorted(tmp_path.glob(".out.fsdp-convert/*/finished/*"))
    spoilt, *sound = (done_marker.parent.with_name("output") / done_marker.stem for done_marker in receipts)
    spoilt.write_bytes(bytes(spoilt.stat().st_size))
    times = {path.name: path.stat().st_mtime_ns for path in sound}
    assert len(times) >= 2 and not (tmp_path / "out").exists()
    assert convert(trained, tmp_path / "out")
    assert times == {name: (tmp_path / "out" / name).stat().st_mtime_ns for name in times}
    assert not convert(trained, tmp_path / "whole")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole") and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", ["shard", "base", "option"])
def test_a_changed_input_or_option_discards_them(cli, trained, tmp_path, change):
    interrupt(cli, trained, signal.SIGKILL)
    if file := {"shard": trained.shards / "__1_0.distcp", "base": trained.base / "model.safetensors"}.get(change):
        file.touch()
    assert not convert(trained, tmp_path / "out", dtype="keep" if change == "option" else "auto")


def test_ctrl_c_keeps_nothing(cli, trained, tmp_path):
    interrupt(cli, trained, signal.SIGINT).refused()
    assert list(tmp_path.iterdir()) == [trained.folder]


@pytest.mark.slow
def test_ranks_go_on_from_shards_in_a_bucket(cli, trained, s3, tmp_path):
    bucket = s3.new_bucket()
    assert f"{bucket}/out/.fsdp-convert" in interrupt(cli, trained, signal.SIGTERM, f"s3://{bucket}/out").stderr
    assert all(name.startswith(".fsdp-convert/") for name in s3.objects(bucket, "out/"))
    result = command([tmp_path] * 2, *trained.arguments(), *SHARDS, "-o", f"s3://{bucket}/out", "--json").succeeded()
    assert "shards-reused" in result.whole.stdout
    convert(trained, tmp_path / "whole")
    assert s3.objects(bucket, "out/") == snapshot(tmp_path / "whole")


def test_the_python_api_installs_no_signal_handler(trained, tmp_path, monkeypatch):
    """Putting a handler back is not enough, since Python does not know of a native one, such as faulthandler's."""
    installed = []
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", lambda *arguments: installed.append(arguments))
        convert(trained, tmp_path / "out")
    assert not installed
