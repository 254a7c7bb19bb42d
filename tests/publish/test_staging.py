"""The staging folder and the rename, with a few bytes in place of a model."""

import errno
import itertools
import os
import random
import shutil
import signal
import struct
import uuid
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import fsdp_convert
from fsdp_convert.errors import OutputError
from fsdp_convert.options import ConvertOptions
from fsdp_convert.publish import folder as folders
from fsdp_convert.publish.destination import Destination
from fsdp_convert.publish.record import RECORD, Record, file_entry
from fsdp_convert.publish.staging import Stage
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
    with destination.stage({}, uuid.uuid4().hex) as stage:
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
    with pytest.raises(OutputError, match=os.strerror(errno.EDQUOT)):
        publish(tmp_path / "out")
    assert held(tmp_path / "out") == OLD


def _signal_at_moments(way: str, number: int, share: float) -> None:
    output, users = Path("out"), USERS if way == "user's files" else {}
    if way == "no swap":
        folders._exchange = lambda *_: False
    if way == "mount point":
        folders.is_mount = lambda _: True
    if way.startswith("mounted bucket"):
        os.rename = Path.rename = _unsupported
    before, after = {} if way.endswith("absent") else OLD | users, NEW | users
    dice = random.Random(way)
    for moment in (moment for moment in itertools.count() if dice.random() < share):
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


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("way", "number"), [(way, signal.SIGKILL) for way in WAYS] + [("user's files", signal.SIGINT)])
@pytest.mark.parametrize("share", [0.15, pytest.param(1, marks=pytest.mark.slow)])
def test_a_signal_at_any_moment_leaves_the_old_output_or_the_new(tmp_path, way, number, share):
    in_own_process(_signal_at_moments, way, number, share, cwd=tmp_path)


class Killed(BaseException):
    pass


def publish_until(name: str, output: Path, monkeypatch) -> None:
    """Leave what a kill leaves just before that file arrives, in a destination that is filled file by file."""
    rename = Path.rename

    def rename_or_die(old, new):
        if old.name == name:
            monkeypatch.setattr(Stage, "close", lambda *_, **__: None)
            raise Killed
        return rename(old, new)

    monkeypatch.chdir(output)
    monkeypatch.setattr(Path, "rename", rename_or_die)
    with pytest.raises(Killed):
        publish(output)
    monkeypatch.undo()


@pytest.mark.parametrize("before", [USERS | OLD, {}], ids=["replacing", "first"])
@pytest.mark.parametrize(
    ("killed_before", "mine"),
    [
        ("head.safetensors", {"model.safetensors": b"own"}),
        ("head.safetensors", {"model.safetensors": NEW["model.safetensors"]}),
        ("config.json", {"model.safetensors": b"own"}),
        ("config.json", {"config.json": b"own", "model-2-of-2.safetensors": b"own 2"}),
    ],
)
def test_recovery_keeps_what_the_user_has_put_there_since(tmp_path, monkeypatch, before, killed_before, mine):
    (output := tmp_path / "out").mkdir()
    fill(output, before)
    publish_until(killed_before, output, monkeypatch)
    fill(output, mine)
    recover(output)
    assert held(output) == (USERS if before else {}) | mine


def acl_for(user: int) -> bytes:
    """As `setfacl -m u:USER:rx` leaves a private folder: the owner, that user, the group, the mask and the others."""
    entries = [(1, 7, -1), (2, 5, user), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def access(path: Path) -> tuple:
    acls = {name: os.getxattr(path, name) for name in os.listxattr(path)} if hasattr(os, "listxattr") else {}
    return oct(path.stat().st_mode), path.stat().st_gid, acls


@pytest.mark.parametrize("before", [OLD, {}], ids=["replacing", "empty"])
@pytest.mark.parametrize("acl_on", [None, "out", "parent"])
def test_a_private_folder_stays_private_and_so_does_its_stage(tmp_path, before, acl_on):
    (output := tmp_path / "out").mkdir()
    group = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(output, -1, group)
    output.chmod(0o2750)
    for kind in ("access", "default") if acl_on else ():
        try:
            os.setxattr(output if acl_on == "out" else tmp_path, f"system.posix_acl_{kind}", acl_for(1234))
        except (AttributeError, OSError):
            pytest.skip("this file system has no POSIX ACLs")
    fill(output, before)
    wanted = access(output)
    with staged(output) as (folder, commit):
        assert access(folder) == wanted
        commit(fill(folder, NEW))
    assert access(output) == wanted and held(output) == NEW
    assert {path.stat().st_gid for path in output.rglob("*")} == {group}


def test_a_folder_that_is_made_private_during_the_run_stays_so(tmp_path):
    with staged(output := tmp_path / "out") as (folder, commit):
        output.mkdir(0o700)
        commit(fill(folder, NEW))
    assert output.stat().st_mode & 0o777 == 0o700 and held(output) == NEW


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


def test_the_same_command_finishes_a_publication_that_was_killed(case, tmp_path, monkeypatch):
    convert = partial(
        fsdp_convert.convert, case("llama-full").checkpoint, raw=True, output=(output := tmp_path / "out")
    )
    output.mkdir()
    publish_until("config.json", output, monkeypatch)
    assert held(output) and convert().files.keys() == held(output).keys()


def test_a_second_run_is_refused_and_does_not_disturb_the_first(tmp_path):
    output = tmp_path / "out"
    (tmp_path / "link").symlink_to(output)
    with staged(output) as (folder, commit):
        record = fill(folder, NEW)
        for name in ("out", "link"):
            with pytest.raises(OutputError, match=name):
                publish(tmp_path / name, OLD)
        commit(record)
    assert held(output) == NEW


def test_a_copy_that_a_kill_cut_short_on_a_mounted_bucket_is_made_again(tmp_path, monkeypatch):
    def copy_or_die(source, target, copy=shutil.copyfile):
        if target.endswith("model.safetensors"):
            Path(target).write_bytes(NEW["model.safetensors"][:2])
            patch.setattr(Stage, "close", lambda *_, **__: None)
            raise Killed
        copy(source, target)

    fill(output := tmp_path / "out", OLD)
    monkeypatch.setattr(Path, "rename", _unsupported)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(shutil, "copyfile", copy_or_die)
        publish(output)
    recover(output)
    assert held(output) == NEW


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
