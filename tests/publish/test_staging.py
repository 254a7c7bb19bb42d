"""The staging folder and the rename, with a few bytes in place of a model."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from fsdp_convert.errors import OutputError
from fsdp_convert.options import ConvertOptions
from fsdp_convert.publish import folder as folders
from fsdp_convert.publish.destination import Destination
from fsdp_convert.publish.record import RECORD, Record, file_entry
from tests.publish.faults import in_own_process, signalled_at, snapshot

USERS = {"notes.md": b"mine", "extra/results.json": b"mine too"}
OLD = {"config.json": b"old", "model.safetensors": b"old 1", "model-2-of-2.safetensors": b"old 2"}
NEW = {"config.json": b"new", "model.safetensors": b"new", "extra/head.safetensors": b"new head"}


def fill(folder: Path, files: dict[str, bytes]) -> Record:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    entries = {name: file_entry(len(data), zlib.crc32(data)) for name, data in files.items()}
    return Record("model", {}, None, None, None, {}, files=entries)


@contextmanager
def staged(output: Path):
    """The folder to fill, and the function that commits its record."""
    destination = Destination(str(output), ConvertOptions(overwrite=True))
    with destination.stage({}) as stage:
        yield Path(stage.folder.path), partial(destination.commit, stage)


def publish(output: Path, files: dict[str, bytes] = NEW) -> None:
    with staged(output) as (folder, commit):
        commit(fill(folder, files))


def recover(output: Path) -> None:
    Destination(str(output), ConvertOptions()).recover()


def held(output: Path) -> dict[str, bytes]:
    return {name: data for name, data in snapshot(output).items() if name != RECORD}


def test_nothing_shows_before_publishing_and_nothing_else_stays(tmp_path):
    output = tmp_path / "new" / "parent" / "out"
    with staged(output) as (folder, commit):
        record = fill(folder, NEW)
        assert not output.exists()
        commit(record)
    assert held(output) == NEW and list(output.parent.iterdir()) == [output]


def test_a_failure_removes_even_the_parents_that_it_made(tmp_path):
    with pytest.raises(FileNotFoundError), staged(tmp_path / "new" / "out") as (folder, _):
        fill(folder, NEW)
        (tmp_path / "an input").read_bytes()  # not the output's fault, and so not reported as that
    assert not list(tmp_path.iterdir())


def test_every_file_is_synced_before_the_rename_and_the_parent_after(tmp_path, monkeypatch):
    output, synced = tmp_path / "out", {}
    monkeypatch.setattr(os, "fsync", lambda number: synced.setdefault(os.fstat(number).st_ino, output.exists()))
    publish(output)
    assert [synced[path.stat().st_ino] for path in (output, *output.rglob("*"))] == [False] * 6
    assert synced[tmp_path.stat().st_ino]


def test_a_failed_sync_keeps_the_old_output(tmp_path, monkeypatch):
    def fail(_number):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    fill(tmp_path / "out", OLD)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OutputError, match=r"out cannot be written: Dis. quota"):
        publish(tmp_path / "out")
    assert held(tmp_path / "out") == OLD


def _signal_at_every_moment(way: str, number: int) -> None:
    output, users = Path("out"), USERS if way == "user's files" else {}
    if way == "no swap":
        folders._exchange = lambda *_: False
    if way == "mount point":
        folders.is_mount = lambda _: True
    if way.startswith("mounted bucket"):
        os.rename = Path.rename = _unsupported
    before, after = {} if way.endswith("absent") else OLD | users, NEW | users
    for moment in itertools.count():
        shutil.rmtree(output, ignore_errors=True)
        fill(output, before)
        if not signalled_at(moment, partial(publish, output), number):
            break
        found = held(output)
        if way in ("absent", "swap") or number == signal.SIGINT:
            assert found in (before, after), moment
        elif found not in (before, after):  # no loader finds a config, nor a mix
            assert "config.json" not in found and users.items() <= found.items(), moment
            assert found.items() <= before.items() or found.items() <= after.items(), moment
        recover(output)
        assert held(output) in (before, after), moment
        assert not list(Path().rglob("*.fsdp-convert")), moment
    assert moment > 10 and held(output) == after


def _unsupported(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


WAYS = ("absent", "swap", "no swap", "mount point", "user's files", "mounted bucket", "mounted bucket, absent")


@pytest.mark.parametrize(("way", "number"), [(way, signal.SIGKILL) for way in WAYS] + [("user's files", signal.SIGINT)])
@pytest.mark.slow
def test_a_signal_at_any_moment_leaves_the_old_output_or_the_new(tmp_path, way, number):
    in_own_process(_signal_at_every_moment, way, number, cwd=tmp_path)


def test_a_half_published_output_that_the_user_deletes_does_not_come_back_in_part(tmp_path, monkeypatch):
    output, rename = tmp_path / "out", Path.rename
    fill(output, OLD | USERS)
    with monkeypatch.context() as patch, pytest.raises(OutputError):
        patch.setattr(
            Path, "rename", lambda old, new: (_unsupported if old.name == "config.json" else rename)(old, new)
        )
        publish(output)
    shutil.rmtree(output)
    recover(output)
    assert not list(tmp_path.iterdir())


def test_a_second_run_is_refused_and_does_not_disturb_the_first(tmp_path):
    output = tmp_path / "out"
    (tmp_path / "link").symlink_to(output)
    with staged(output) as (folder, commit):
        record = fill(folder, NEW)
        for name in ("out", "link"):
            with pytest.raises(OutputError, match="Another run is writing"):
                publish(tmp_path / name, OLD)
        commit(record)
    assert held(output) == NEW


def test_without_locks_two_runs_still_do_not_mix(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(OutputError, match="changed from outside"), staged(tmp_path / "out") as (folder, commit):
        record = fill(folder, NEW)
        publish(tmp_path / "out", OLD)
        fill(folder, {"config.json": NEW["config.json"]})
        commit(record)
    assert held(tmp_path / "out") == OLD


def test_long_names_that_begin_alike_are_staged_apart(tmp_path):
    first, second = (tmp_path / ("模" * 84 + end) for end in "ab")
    with staged(first):
        publish(second)
    assert list(tmp_path.iterdir()) == [second]


@pytest.mark.parametrize("before", [OLD, {}], ids=["to a model", "dangling"])
def test_a_symlink_stays_and_its_target_is_replaced(tmp_path, before):
    fill(tmp_path / "disk/target", before)
    (tmp_path / "out").symlink_to("disk/target")
    publish(tmp_path / "out")
    assert (tmp_path / "out").is_symlink() and held(tmp_path / "disk/target") == NEW


def test_the_working_directory_is_filled_from_inside(tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    monkeypatch.chdir(tmp_path)
    publish(Path())
    assert Path().samefile(tmp_path) and held(Path()) == NEW
