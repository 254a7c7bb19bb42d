"""Reading ahead takes what the writer will need, in its order, and nothing else."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

import fsdp_convert
from fsdp_convert.engine.read_ahead import ReadAhead
from tests.training.synthetic import write_dcp

MIB = 1 << 20


@pytest.fixture
def read_ahead(tmp_path, monkeypatch):
    """Converts a checkpoint, and gives the value that fills each range that was read ahead."""
    weights = {f"{name}.weight": torch.full((2, MIB // 4), value) for value, name in ((1.0, "b"), (2.0, "a"))}
    moments = {"state": {"a.weight": {"exp_avg": torch.full((2, MIB // 4), 3.0)}}, "param_groups": [{"lr": 1}]}
    write_dcp({"optimizer": moments, "model": weights}, tmp_path / "checkpoint", 2)
    values, start = [], ReadAhead.start

    def record(target, source, offset, length):
        assert MIB < length < MIB + 4096
        values.append(torch.frombuffer(bytearray(os.pread(source, 8192, offset)), dtype=torch.float32)[-1].item())

    def start_and_wait(self, tensors):
        before = set(threading.enumerate())
        start(self, tensors)
        for thread in set(threading.enumerate()) - before:
            thread.join()

    monkeypatch.setattr("fsdp_convert.engine.read_ahead._THREADS", 1)
    monkeypatch.setattr(os, "sendfile", record)
    monkeypatch.setattr(ReadAhead, "start", start_and_wait)

    def convert(**options):
        values.clear()
        fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True, **options)
        return values

    return convert


def test_the_weights_are_read_in_order_without_the_optimizer_and_only_to_be_written(read_ahead):
    assert read_ahead(dry_run=True) == []
    assert read_ahead(skip_existing=True) == [1, 1, 2, 2]
    assert read_ahead(skip_existing=True) == []


def test_it_stops_at_half_of_the_free_memory(read_ahead, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=7 * MIB))
    assert read_ahead() == [1, 1, 2]
