"""Each snapshot of the ranks' files has its own listings, stamps and descriptors, on every node."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from fsdp_convert.distributed.launch import run_on_rank_zero
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place
from tests.distributed.launcher import launch


@pytest.fixture
def on_two_nodes(tmp_path):
    """Call `scenario(group, run)` on the first rank. Each node has a folder `run` of its own."""
    nodes = [tmp_path / name for name in ("first", "second")]
    for node in nodes:
        (node / "run").mkdir(parents=True)
    return lambda scenario: launch(nodes, _lead, scenario).succeeded()


def _lead(scenario):
    run_on_rank_zero("run", True, lambda group: scenario(group, Place(group.store, os.fspath(Path("run").absolute()))))


def save(node, name, data=b"abcdef"):
    (path := Path("..", node, "run", name)).parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def read(group, place):
    return place.read()


def open_shards(group):
    links = (Path(f"/proc/self/fd/{number}") for number in range(psutil.Process().num_fds() + 64))
    return sum(link.is_symlink() and "shard" in str(link.readlink()) for link in links)


def steps_appear(group, run):
    assert run.folders() == []
    save("first", "step-1/index")
    shard = save("second", "step-1/shard")
    assert (run.folders(), run.snapshot().folders()) == ([], ["step-1"])
    step = run.snapshot() / "step-1"
    assert step.files() == ["index", "shard"]
    assert (step / "shard").modified == shard.stat().st_mtime
    assert group.run(read, step / "shard") == group.run(read, step / "index") == [b"abcdef"] * 2


def test_a_new_snapshot_sees_steps_that_any_node_saved_later(on_two_nodes):
    on_two_nodes(steps_appear)


def files_change(group, run):
    for node in ("first", "second"):
        save(node, node)
        early = run.snapshot() / node
        assert early.read(0, 2) == b"ab"
        save(node, node, b"rewritten")
        with pytest.raises(CheckpointError, match=node):
            early.store.check_unchanged()
        late = run.snapshot() / node
        assert late.read(0, 2) == b"re"
        late.store.check_unchanged()
        early.store.close_files()
        with pytest.raises(CheckpointError, match=node):
            group.run(read, early)


def test_a_changed_file_fails_only_the_snapshot_that_listed_it(on_two_nodes):
    on_two_nodes(files_change)


def steps_rotate(group, run):
    paths = [save("first", "step/shard-0"), save("second", "step/shard-1")]
    step = run.snapshot() / "step"
    assert step.store.hold((step / name).path for name in step.files())
    for path in paths:
        shutil.rmtree(path.parent)
    assert [group.run(read, step / name) for name in step.files()] == [[b"abcdef"] * 2] * 2
    assert group.run(open_shards) == [1, 1]
    step.store.close_files()
    assert group.run(open_shards) == [0, 0]

    save("second", "shard")
    assert (run.snapshot() / "shard").read() == b"abcdef"
    run.snapshot()
    assert group.run(open_shards) == [0, 0]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux")
def test_held_files_outlive_their_deletion_until_the_snapshot_is_closed_or_dropped(on_two_nodes):
    on_two_nodes(steps_rotate)
