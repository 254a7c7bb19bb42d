"""The choice of a device, with pretended GPUs, and the checks on real ones."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fsdp_convert.distributed.group import Group
from fsdp_convert.distributed.launch import run_on_rank_zero
from fsdp_convert.engine.devices import CPU, choose_device, common_device, run_on_device
from fsdp_convert.errors import ModelError, UsageError
from fsdp_convert.reports import Notes
from tests.distributed.launcher import command, files_of, launch

GB = 10**9
BUSY = RuntimeError("CUDA-capable device(s) is/are busy or unavailable")


def pretend_gpus(patch, free=80 * GB, count=2, *, has_nvml=False, fault=None):
    cuda = mock.Mock(wraps=torch.cuda)
    cuda.is_available.return_value, cuda.is_initialized.return_value = True, False
    cuda.device_count.return_value = count
    cuda.memory_reserved.return_value = cuda.memory_allocated.return_value = 0
    cuda.get_device_properties.return_value = SimpleNamespace(total_memory=80 * GB)
    cuda.device_memory_used = mock.Mock(return_value=80 * GB - free, side_effect=None if has_nvml else ImportError)
    cuda.mem_get_info.return_value = (free, 80 * GB)
    pretended = SimpleNamespace(**vars(torch) | {"cuda": cuda, "ones": mock.Mock(side_effect=fault)})
    patch.setattr("fsdp_convert.engine.devices.torch", pretended)
    return pretended


def rank(local_rank, local_size):
    group = Group()
    group.local_rank, group.local_size = local_rank, local_size
    return group


def test_each_rank_takes_its_own_gpu(monkeypatch):
    pretend_gpus(monkeypatch)
    assert choose_device("auto", Group()) == torch.device("cuda", 0)
    assert choose_device("auto", rank(1, 2)) == torch.device("cuda", 1)
    assert choose_device("cpu", rank(1, 2)) == CPU


@pytest.mark.parametrize(("visible", "own"), [(4, 3), (1, 0)])
def test_a_rank_that_works_alone_takes_its_own_gpu(monkeypatch, visible, own):
    pretend_gpus(monkeypatch, count=visible)
    for name, value in {"TORCHELASTIC_RUN_ID": "job", "RANK": "11", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    assert choose_device("auto", Group()) == torch.device("cuda", own)


def test_a_child_of_a_training_rank_leaves_the_gpu_to_training(monkeypatch):
    pretend_gpus(monkeypatch)
    monkeypatch.setattr("fsdp_convert.engine.devices.started_by_training", lambda: True)
    assert (choose_device("auto", Group()), choose_device("cuda", Group()).type) == (CPU, "cuda")


def test_checks_run_on_the_cpu_unless_a_gpu_is_asked_for(monkeypatch):
    pretend_gpus(monkeypatch)
    devices = [run_on_device(lambda device: device.type, choice, Group(), Notes()) for choice in ("auto", "cuda")]
    assert devices == ["cpu", "cuda"]


def test_a_gpu_that_was_asked_for_and_is_busy_costs_no_output(monkeypatch):
    pretend_gpus(monkeypatch, fault=BUSY)
    assert run_on_device(lambda device: device, "cuda", Group(), notes := Notes()) == CPU
    assert [(note.kind, "busy" in note.text) for note in notes] == [("note", True)]


def test_the_callers_precision_is_restored_after_a_failed_check():
    def check(device):
        torch.testing.assert_close(values @ values, exact, rtol=0, atol=0)
        raise ZeroDivisionError

    values = torch.randn(64, 64)
    exact = values @ values
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(ZeroDivisionError):
            run_on_device(check, "cpu", Group(), Notes())
        assert torch.get_float32_matmul_precision() == "medium"
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_ranks_never_share_a_gpu(monkeypatch):
    pretend_gpus(monkeypatch)
    assert choose_device("auto", rank(0, 3)) == CPU
    with pytest.raises(UsageError, match="3 ranks share 2 GPUs"):
        choose_device("cuda", rank(0, 3))


@pytest.mark.parametrize(
    ("state", "phrase"),
    [
        ({"free": GB}, "GB is free"),
        ({"fault": BUSY}, "busy"),
        ({"fault": torch.cuda.DeferredCudaCallError()}, "Deferred"),
    ],
)
def test_a_full_or_busy_gpu_is_passed_over_unless_it_was_asked_for(monkeypatch, state, phrase):
    pretend_gpus(monkeypatch, **state)
    assert choose_device("auto", Group(), 5 * GB) == CPU
    with pytest.raises(ModelError, match=f"{phrase}.*--device cpu"):
        choose_device("cuda", Group(), 5 * GB)


def test_a_gpu_that_trains_is_not_touched_where_nvml_can_tell(monkeypatch):
    pretended = pretend_gpus(monkeypatch, 10 * GB, has_nvml=True)
    assert choose_device("auto", Group(), 20 * GB) == CPU
    assert not pretended.cuda.mem_get_info.called
    assert not pretended.ones.called


def agree(free):
    pretend_gpus(pytest.MonkeyPatch(), free[int(os.environ["RANK"])])
    return run_on_rank_zero("checkpoint", True, lambda group: group.run(common_device, "auto", 5 * GB))[0]


@pytest.mark.parametrize(("free", "devices"), [((9 * GB, 9 * GB), "cuda:0 cuda:1"), ((9 * GB, GB), "cpu cpu")])
def test_all_ranks_use_their_gpus_or_none_does(tmp_path, free, devices):
    assert launch([tmp_path] * 2, agree, free).succeeded().values[0] == list(map(torch.device, devices.split()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_wrong_usage(case, cli, tmp_path):
    cli(*case("llama-full").arguments(), "--device", "cuda").refused("--device cpu", status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen-tied", "neox-lora-train", "mixtral", "t5-added-tokens"])
def test_gpus_verify_the_bytes_that_the_cpu_writes(case, cli, tmp_path, name):
    words = [*case(name).arguments(), "--verify", "full", "--json"]
    cli(*words, "--device", "cpu", "-o", "cpu").succeeded()
    job = command([tmp_path] * min(2, torch.cuda.device_count()), *words, "--device", "cuda", "-o", "gpu").succeeded()
    statuses = {check["name"]: check["status"] for check in job.whole.json_lines()[0]["checks"]}
    assert statuses["forward"] == statuses["logits"] == "passed"
    assert files_of(tmp_path / "gpu") == files_of(tmp_path / "cpu")
