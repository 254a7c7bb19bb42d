"""Reading ahead takes what the writer will need, in its order, and nothing else."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fsdp_convert
from fsdp_convert.engine.read_ahead import ReadAhead
from fsdp_convert.formats.dcp import read_dcp
from fsdp_convert.storage.store import LocalStore, Place
from tests.training.synthetic import write_dcp

MIB = 1 << 20


@pytest.fixture
def checkpoint(tmp_path):
    """Two weights of two chunks each, which are filled with 1 and with 2."""
    weights = {f"{name}.weight": torch.full((2, MIB // 4), value) for value, name in ((1.0, "b"), (2.0, "a"))}
    moments = {"state": {"a.weight": {"exp_avg": torch.full((2, MIB // 4), 3.0)}}, "param_groups": [{"lr": 1}]}
    write_dcp({"optimizer": moments, "model": weights}, tmp_path / "checkpoint", 2)
    return tmp_path / "checkpoint"


def value_at(descriptor, offset):
    return torch.frombuffer(bytearray(os.pread(descriptor, 8192, offset)), dtype=torch.float32)[-1].item()


@pytest.fixture
def reading(checkpoint, monkeypatch):
    """Starts to read ahead with so much free memory. It gives the value in each range that is read, or evicted."""
    ahead, read, evicted = ReadAhead(), queue.Queue(), []
    tensors = read_dcp(Place(LocalStore(), str(checkpoint))).tensors
    weights = [tensors["model.b.weight"], tensors["model.a.weight"]]
    monkeypatch.setattr("fsdp_convert.engine.read_ahead._THREADS", 0)
    monkeypatch.setattr(os, "sendfile", lambda target, source, offset, length: read.put(value_at(source, offset)))
    monkeypatch.setattr(os, "posix_fadvise", lambda file, offset, *_: evicted.append(value_at(file, offset)))

    def start(free):
        monkeypatch.setattr("fsdp_convert.engine.read_ahead.available_memory", lambda: free)
        ahead.start(weights)
        return pool.submit(ahead._work)

    with ThreadPoolExecutor(1) as pool:
        yield SimpleNamespace(start=start, ahead=ahead, weights=weights, read=read, evicted=evicted)
        ahead.stop()


def test_only_weights_that_will_be_written_are_read_during_the_imports(checkpoint, tmp_path, monkeypatch):
    def first_read(**options):
        starts = []
        monkeypatch.setattr(ReadAhead, "start", lambda _, tensors, *sharers: starts.append([t.name for t in tensors]))
        monkeypatch.setattr("fsdp_convert.engine.writer.ReadAhead", mock.Mock)
        fsdp_convert.convert(checkpoint, output=tmp_path / "out", raw=True, **options)
        return starts[0]

    assert first_read(dry_run=True) == []
    assert first_read(skip_existing=True) == ["model.b.weight", "model.a.weight"]
    assert first_read(skip_existing=True) == []


def test_a_job_that_fits_in_memory_is_read_in_order_and_stays_cached(reading):
    reading.start(100 * MIB).result(60)
    reading.ahead.passed(reading.weights[0])
    assert (list(reading.read.queue), reading.evicted) == ([1, 1, 2, 2], [])


def test_a_larger_job_is_read_as_the_writer_makes_room_and_is_evicted_behind_it(reading):
    worker = reading.start(4 * MIB)
    assert [reading.read.get(timeout=60) for _ in range(2)] == [1, 1]
    with pytest.raises(queue.Empty):
        reading.read.get(timeout=0.2)
    reading.ahead.passed(reading.weights[0])
    assert [reading.read.get(timeout=60) for _ in range(2)] == [2, 2]
    assert reading.evicted == [1, 1]
    reading.ahead.stop()
    worker.result(60)


def test_a_fuse_mount_is_left_alone(reading, checkpoint, monkeypatch):
    monkeypatch.setattr("fsdp_convert.storage.machine._mounts", lambda: {checkpoint.parent.resolve(): "fuse.rclone"})
    reading.start(100 * MIB).result(60)
    assert reading.read.empty()
