"""A store serves files as it first listed them, or fails."""

import os
import pickle
import shutil
import time
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.remote import open_place
from fsdp_convert.storage.store import LocalStore, Place


@pytest.fixture(params=["disk", "s3", "memory"])
def shard(request, tmp_path):
    """A listed file, and a function that writes it again."""
    if request.param == "s3":
        url = f"s3://{request.getfixturevalue('s3').new_bucket()}/run/shard"
    else:
        url = f"{'memory://' * (request.param == 'memory')}{tmp_path}/shard"
    files, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)

    def write(data):
        time.sleep(0.02)  # a disk's clock ticks only every few milliseconds
        files.pipe_file(path, data)

    write(b"old save")
    place = open_place(url.rpartition("/")[0], LocalStore()) / "shard"
    assert place.size == 8
    yield place, write
    files.rm_file(path)


def read_to_the_end(place):
    data = place.read(4, 4)
    place.store.check_unchanged()
    return data


@pytest.mark.parametrize("moment", ["after the listing", "between reads", "before another rank reads"])
def test_a_file_that_is_replaced_by_one_of_its_size_is_noticed(shard, moment):
    place, write = shard
    if moment == "between reads":
        assert place.read(0, 4) == b"old "
    write(b"new data")
    if moment == "before another rank reads":
        place = pickle.loads(pickle.dumps(place))
    with pytest.raises(CheckpointError, match="shard"):
        read_to_the_end(place)
    assert read_to_the_end(place.snapshot()) == b"data"


def test_a_file_that_was_read_at_once_may_change_afterwards(shard):
    place, write = shard
    assert place.read() == b"old save"
    write(b"the next model card")
    place.store.check_unchanged()


def test_a_file_has_a_time_and_a_folder_has_none(shard):
    place, _ = shard
    assert place.modified == pytest.approx(time.time(), abs=600)
    assert place.parent.modified is None and (place.parent / "absent").modified is None


def test_held_files_outlive_their_folder_until_they_are_closed(tmp_path):
    (tmp_path / "step").mkdir()
    (tmp_path / "step/shard").write_bytes(b"old save")
    place = Place(LocalStore(), str(tmp_path / "step/shard"))
    assert place.store.hold([place.path])
    shutil.rmtree(tmp_path / "step")
    assert place.is_file() and read_to_the_end(place) == b"save"
    place.store.close_files()
    with pytest.raises(CheckpointError):
        place.read()


def test_all_stores_together_stay_within_the_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (160, 160))
    paths = [str(tmp_path / str(number)) for number in range(100)]
    for path in paths:
        Path(path).write_bytes(b"data")
    stores, before = [LocalStore() for _ in range(5)], len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert not stores[0].hold(paths)
    assert {Place(store, path).read() for store in stores for path in paths} == {b"data"}
    assert len(os.listdir("/dev/fd")) - before < 60  # noqa: PTH208


class Guarded(LocalFileSystem):
    """Takes a user from the URL, as sftp does, and refuses to list folders as gcsfs does."""

    def __init__(self, user=None, **settings):
        super().__init__(**settings)
        self.user = user

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"user": fsspec.utils.infer_storage_options(url).get("username")}

    def ls(self, path, **settings):
        if self.user != "alice":
            raise ValueError("Bucket is requester pays")
        if not path.endswith("run"):
            raise OSError("Forbidden")
        return super().ls(path, **settings)


def test_options_in_a_url_apply_and_only_a_refusal_of_the_named_folder_is_an_error(tmp_path):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/shard").write_bytes(b"data")
    place = open_place(f"guarded://alice:secret@host{tmp_path}/run/", LocalStore())
    assert place.parent.entries == {} and place.files() == ["shard"]
    assert str(place / "shard") == f"guarded://alice@host{tmp_path}/run/shard"
    with pytest.raises(CheckpointError, match="requester pays"):
        open_place(f"guarded://bob@host{tmp_path}/run", LocalStore()).files()
