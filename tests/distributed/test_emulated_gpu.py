"""The code that runs on a GPU, on an emulated one. Whatever goes wrong there, the output is kept."""

from functools import partial

import pytest
import torch

import fsdp_convert
from tests.distributed import emulated_gpu
from tests.distributed.launcher import launch
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.skipif(not emulated_gpu.IS_SUPPORTED, reason="needs torch's backends in Python")


def with_tf32(fault=None):
    torch.backends.fp32_precision = "tf32"  # as Trainer sets it
    emulated_gpu.install(fault)


def verify_fully(cli, trained, *words, fault=None):
    """The notes about the GPU, after all checks have passed."""
    result = cli(
        *trained.arguments(),
        *words,
        "--device",
        "cuda",
        "--verify",
        "full",
        "-o",
        "out",
        "--json",
        before=partial(with_tf32, fault),
    )
    [report] = result.succeeded().json_lines()
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert statuses["forward"] == statuses["logits"] == statuses.get("prompt", "passed") == "passed", report["checks"]
    assert set((cli.cwd / "products.log").read_text().split()) == {"ieee"}
    return [note["text"] for note in report["notes"] if note["code"] == "gpu-fallback"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "words"), [("qwen-tied", ["--prompt", "Water"]), ("neox-lora-train", ["--merge"]), ("mixtral", [])]
)
def test_the_checks_run_on_the_device_without_tf32(cli, case, name, words):
    assert verify_fully(cli, case(name), *words) == []


def raise_error(kind, result):
    raise kind("no luck")


def spoil(value, result):
    result.add_(value)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(partial(raise_error, torch.OutOfMemoryError), id="out of memory"),
        pytest.param(partial(raise_error, torch.cuda.DeferredCudaCallError), id="no RuntimeError"),
        pytest.param(partial(spoil, float("nan")), id="NaN"),
    ],
)
def test_a_check_that_fails_on_the_device_is_repeated_on_the_cpu(cli, case, tmp_path, fault):
    assert verify_fully(cli, case("llama-full"), "--strict", fault=fault)
    assert_same_model(case("llama-full"), tmp_path / "out")


def compare_devices(checkpoint, base):
    torch.distributed.init_process_group("gloo")
    emulated_gpu.install()
    on_cpu, on_device = (
        fsdp_convert.load_model(checkpoint, base=base, device=device, distributed=False) for device in ("cpu", "auto")
    )
    assert {tensor.device for tensor in [*on_device.parameters(), *on_device.buffers()]} == {emulated_gpu.DEVICE}
    ids = torch.arange(8)[None]
    with torch.no_grad():
        torch.testing.assert_close(on_device(ids.to(emulated_gpu.DEVICE)).logits.cpu(), on_cpu(ids).logits)
        with pytest.raises(RuntimeError, match="same device"):
            on_device(ids)


def test_a_live_model_is_whole_on_the_device(case, tmp_path):
    launch([tmp_path], compare_devices, case("qwen-tied").checkpoint, case("qwen-tied").base).succeeded()
