"""Mounts that are less than a disk, each simulated by refusing the calls that it refuses."""

import errno
import os
from pathlib import Path

import pytest

import fsdp_convert
from fsdp_convert.errors import OutputError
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


def gcsfuse(monkeypatch, mount):
    refuse(monkeypatch, Path, "rename", errno.EMFILE, lambda path, _: path.is_dir())


def mountpoint_s3(monkeypatch, mount):
    def is_out_of_order(number, _, offset):
        return Path(f"/proc/self/fd/{number}").resolve().is_relative_to(mount) and offset != os.fstat(number).st_size

    refuse(monkeypatch, Path, "rename", errno.ENOSYS, lambda *_: True)
    refuse(monkeypatch, os, "pwrite", errno.EINVAL, is_out_of_order)


@pytest.mark.parametrize("simulate", [smb, gcsfuse, mountpoint_s3])
def test_an_output_is_written_and_replaced(case, tmp_path, monkeypatch, simulate):
    trained = case("llama-full")
    monkeypatch.setattr("fsdp_convert.publish.folder._exchange", lambda *_: False)
    simulate(monkeypatch, tmp_path)
    for size in ("20kB", "1GB"):
        options = {"base": trained.base, "overwrite": True, "max_shard_size": size}
        report = fsdp_convert.convert(trained.checkpoint, output=tmp_path / "out", **options)
        assert {path.name for path in tmp_path.rglob("*")} == {"out", "conversion.json", *report.files}
    assert_same_model(trained, tmp_path / "out")


def test_a_mount_that_cannot_delete_is_refused_before_any_weights_are_written(case, tmp_path, monkeypatch):
    trained = case("llama-full")
    mountpoint_s3(monkeypatch, tmp_path)
    refuse(monkeypatch, Path, "unlink", errno.EPERM, lambda *_: True)
    with pytest.raises(OutputError, match=os.strerror(errno.EPERM)):
        fsdp_convert.convert(trained.checkpoint, raw=True, output=tmp_path / "out")
    assert not list(tmp_path.rglob("*.safetensors"))
