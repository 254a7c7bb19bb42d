"""Mounts that are less than a disk: real ones of rclone, and others simulated by refusing what they refuse."""

import builtins
import errno
import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import fsdp_convert
from fsdp_convert.errors import OutputError
from fsdp_convert.publish import owner as owners
from tests.publish.test_owner import on_another_node
from tests.publish.test_staging import NEW, OLD, fill, held, publish, staged
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")


def refuse(monkeypatch, owner, name, code, when):
    call = getattr(owner, name)

    def limited(*arguments, **settings):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return call(*arguments, **settings)

    monkeypatch.setattr(owner, name, limited)


def is_open(path, *_):
    return any(link.resolve().is_relative_to(path) for link in list(Path("/proc/self/fd").iterdir()))


def smb(monkeypatch, mount):
    def holds_open_files(path, *_):
        assert not is_open(path)

    refuse(monkeypatch, Path, "rename", errno.EACCES, holds_open_files)
    refuse(monkeypatch, Path, "unlink", errno.EBUSY, is_open)
    refuse(monkeypatch, os, "remove", errno.EBUSY, is_open)


def gcsfuse(monkeypatch, mount):
    refuse(monkeypatch, Path, "rename", errno.EMFILE, lambda path, _: path.is_dir())


def mountpoint_s3(monkeypatch, mount):
    def is_out_of_order(number, _, offset):
        return Path(f"/proc/self/fd/{number}").resolve().is_relative_to(mount) and offset != os.fstat(number).st_size

    def is_uploading(path, *_):
        """An empty file is uploaded only after it is closed."""
        return Path(path).is_relative_to(mount) and Path(path).is_file() and not Path(path).stat().st_size

    def is_rewritten(path, mode="r", *_):
        return "w" in mode and Path(path).is_relative_to(mount) and Path(path).exists()

    refuse(monkeypatch, os, "remove", errno.EPERM, is_uploading)
    refuse(monkeypatch, Path, "unlink", errno.EPERM, is_uploading)
    refuse(monkeypatch, builtins, "open", errno.EPERM, is_rewritten)
    refuse(monkeypatch, Path, "rename", errno.ENOSYS, lambda *_: True)
    refuse(monkeypatch, os, "pwrite", errno.EINVAL, is_out_of_order)


def write_and_replace(trained, folder):
    for size in ("20kB", "1GB"):
        options = {"base": trained.base, "overwrite": True, "max_shard_size": size}
        report = fsdp_convert.convert(trained.checkpoint, output=folder / "out", **options)
        assert {path.name for path in folder.rglob("*")} == {"out", "conversion.json", *report.files}
    assert_same_model(trained, folder / "out")


@pytest.mark.parametrize("simulate", [smb, gcsfuse, mountpoint_s3])
def test_an_output_is_written_and_replaced(case, tmp_path, monkeypatch, simulate):
    trained = case("llama-full")
    monkeypatch.setattr("fsdp_convert.publish.folder._exchange", lambda *_: False)
    simulate(monkeypatch, tmp_path)
    write_and_replace(trained, tmp_path)


def test_a_mount_that_cannot_delete_is_refused_before_any_weights_are_written(case, tmp_path, monkeypatch):
    trained = case("llama-full")
    mountpoint_s3(monkeypatch, tmp_path)
    refuse(monkeypatch, Path, "unlink", errno.EPERM, lambda *_: True)
    with pytest.raises(OutputError, match=os.strerror(errno.EPERM)):
        fsdp_convert.convert(trained.checkpoint, raw=True, output=tmp_path / "out")
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.fixture
def rclone(tmp_path):
    """`rclone(name, *flags)` mounts the folder `remote` at that name."""
    if not shutil.which("rclone"):
        pytest.skip("needs rclone on the PATH")

    def mount(name, *flags):
        (folder := tmp_path / name).mkdir()
        private = ["--config", os.devnull, "--cache-dir", tmp_path / f"{name}-cache"]
        with (log := tmp_path / f"{name}.log").open("w") as file:
            server = subprocess.Popen(["rclone", "mount", tmp_path / "remote", folder, *private, *flags], stderr=file)
        stack.enter_context(server)
        stack.callback(server.terminate)  # on which it unmounts
        deadline = time.monotonic() + 60
        while not folder.is_mount():
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.skip(f"no FUSE mount can be made here: {log.read_text().strip()}")
            time.sleep(0.05)
        return folder

    (tmp_path / "remote").mkdir()
    with ExitStack() as stack:
        yield mount


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["off", "writes"])  # without its cache, files can only be written from start to end
def test_a_real_mount_is_written_and_replaced(case, rclone, cache):
    write_and_replace(case("llama-full"), rclone("mount", "--vfs-cache-mode", cache))


@pytest.mark.slow
def test_a_run_on_a_second_mount_does_not_see_the_lock_and_is_still_refused(rclone, monkeypatch):
    flags = ("--vfs-cache-mode", "writes", "--vfs-write-back", "0s", "--dir-cache-time", "0s", "--inplace")
    first, second = rclone("first", *flags), rclone("second", *flags)
    monkeypatch.setattr(owners, "HEARTBEAT_SECONDS", 0.5)
    with staged(first / "out") as (folder, commit):
        record = fill(folder, NEW)
        with on_another_node(), pytest.raises(OutputError, match="second/out"):
            publish(second / "out", OLD)
        commit(record)
    assert held(first / "out") == NEW
