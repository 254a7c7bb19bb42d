"""Checks that read the output while it is being written."""

import signal
import threading

import pytest
import torch

import fsdp_convert
from fsdp_convert.checks import streaming
from fsdp_convert.distributed.interrupt import INTERRUPT
from fsdp_convert.engine import files, following
from fsdp_convert.tensors.stored import leaves
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint

LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("following"), models.llama()
    model.save_pretrained(folder / "base")
    models.tokenizer().save_pretrained(folder / "base")
    return write_trainer_checkpoint(model.state_dict(), folder / "checkpoint-1"), folder / "base", model.state_dict()


@pytest.fixture
def convert(trained, tmp_path, monkeypatch):
    """The tiny model is treated as a large one: every weight is streamed, followed closely, and evicted."""
    monkeypatch.setattr(streaming, "_SMALL", 256)
    for name, size in {"_LEAD": 0, "_LARGE_READ": 1, "_EVICTION_LAG": 0, "_EVICTION_STEP": 4096}.items():
        monkeypatch.setattr(following, name, size)
    checkpoint, base, _ = trained
    return lambda name="out", **options: fsdp_convert.convert(
        checkpoint, base=base, output=tmp_path / name, device="cpu", **options
    )


def on_writing(monkeypatch, name, action):
    """`action` gets the bytes of that tensor just before they are written, and returns those to write."""
    write = files.FileWriter.write

    def changed(file, index, offset, data):
        return write(file, index, offset, action(data) if file.tensor_file.entries[index].name == name else data)

    monkeypatch.setattr(files.FileWriter, "write", changed)


def forward_of(report):
    return next(check for check in report.checks if check.name == "forward")


@pytest.mark.parametrize("max_shard_size", ["5GB", "10kB"])
def test_the_first_layer_runs_before_the_last_is_written(trained, convert, tmp_path, monkeypatch, max_shard_size):
    expected, has_run, linear = forward_of(convert("after", verify="full")), threading.Event(), streaming._linear
    monkeypatch.setattr(streaming, "_linear", lambda *args: (linear(*args), has_run.set())[0])
    on_writing(monkeypatch, LAST, lambda data: data if has_run.wait(60) else pytest.fail("the check did not follow"))
    assert forward_of(convert(max_shard_size=max_shard_size, threads=3)) == expected
    assert expected.status == "passed" and "loss" in expected.detail
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), trained[2])


def test_the_check_judges_the_bytes_in_the_file(convert, tmp_path, monkeypatch):
    on_writing(monkeypatch, LAST, lambda data: memoryview(b"\xff" * len(data)))
    with pytest.raises(fsdp_convert.VerificationError, match="NaN"):
        convert()
    assert not list(tmp_path.iterdir())


def test_a_header_that_was_written_wrongly_is_not_published(convert, tmp_path, monkeypatch):
    put = files.FileWriter._put
    monkeypatch.setattr(files.FileWriter, "_put", lambda file, at, data: put(file, at, data if at else data[:-20]))
    with pytest.raises(fsdp_convert.OutputError, match=r"out/model\.safetensors"):
        convert()
    assert not list(tmp_path.iterdir())


def test_the_writers_error_ends_a_check_that_waits(convert, tmp_path, monkeypatch):
    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    on_writing(monkeypatch, LAST, fill_the_disk)
    with pytest.raises(fsdp_convert.OutputError, match="No space left"):
        convert()
    assert not list(tmp_path.iterdir())


def test_a_signal_reaches_a_check_that_waits_for_a_weight(convert, tmp_path, monkeypatch):
    def hold_back(data):
        if is_waiting.wait(60):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        was_left.append(is_left.wait(60))
        return data

    def product(weight, *rest, real=streaming._product):
        if not any(leaf.name == "lm_head.weight" for leaf in leaves([weight])):
            return real(weight, *rest)
        try:
            is_waiting.set()
            return real(weight, *rest)
        finally:
            is_left.set()

    is_waiting, is_left, was_left = threading.Event(), threading.Event(), []
    monkeypatch.setattr(streaming, "_ROWS_NUMEL", 64)
    monkeypatch.setattr(streaming, "_product", product)
    on_writing(monkeypatch, "lm_head.weight", hold_back)
    with INTERRUPT.on([signal.SIGUSR1]), pytest.raises(KeyboardInterrupt):
        convert(threads=3)
    assert was_left == [True] and not list(tmp_path.iterdir())


def test_an_interrupt_in_the_check_stops_the_writer(convert, tmp_path, monkeypatch):
    def interrupt(*_):
        is_interrupted.set()
        raise KeyboardInterrupt

    is_interrupted, threads, torch_threads = threading.Event(), set(threading.enumerate()), torch.get_num_threads()
    monkeypatch.setattr(streaming, "_linear", interrupt)
    on_writing(monkeypatch, LAST, lambda data: is_interrupted.wait(60) and data)
    with pytest.raises(KeyboardInterrupt):
        convert()
    assert set(threading.enumerate()) <= threads and torch.get_num_threads() == torch_threads
    assert not list(tmp_path.iterdir())
