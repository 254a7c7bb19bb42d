"""Each kind of run is trained once, and then converted, loaded and resumed on the same kind of device."""

import dataclasses
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.devices import runs
from tests.devices.runs import Training
from tests.distributed.launcher import command, files_of
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk

pytestmark = pytest.mark.slow

KINDS = {
    "full": {},
    "lora": {"lora": True},
    "qlora": {"lora": True, "four_bit": True},
    "moe": {"family": models.mixtral},
    "witness": {"witness": True},
}
TRAININGS = [Training(f"fsdp{fsdp}-{kind}", fsdp, **settings) for fsdp in (1, 2) for kind, settings in KINDS.items()]
# bitsandbytes' optimizers cannot update the DTensors of FSDP2.
TRAININGS.append(Training("fsdp1-qlora-8bit", 1, lora=True, four_bit=True, optimizer="adamw_bnb_8bit"))


@dataclasses.dataclass(frozen=True)
class Trained:
    training: Training
    device: str
    folder: Path
    live: dict[str, torch.Tensor]
    losses: list[float]

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"run/checkpoint-{runs.SAVED_STEP}"

    @property
    def options(self) -> dict[str, object]:
        return {"base": self.folder / "base", **({"lora_alpha": runs.ALPHA} if self.training.lora else {})}

    def words(self) -> list[object]:
        flags = [word for name, value in self.options.items() for word in (f"--{name.replace('_', '-')}", value)]
        return [self.checkpoint, *flags, "--dtype", "keep", "--verify", "full", "--device", self.device, "--json"]

    def live_model(self) -> torch.nn.Module:
        """The live weights in float32 on the CPU. QLoRA's adapter lies on the unquantised base."""
        model = dataclasses.replace(self.training, four_bit=False).model(self.folder / "base")
        trained = {name: tensor for name, tensor in self.live.items() if "lora_" in name or not self.training.lora}
        assert not model.load_state_dict(trained, strict=False).unexpected_keys
        return model.eval()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=TRAININGS, ids=lambda training: training.name)
def trained(request, device, tmp_path_factory):
    training, folder = request.param, tmp_path_factory.mktemp(request.param.name)
    if training.four_bit:
        pytest.importorskip("bitsandbytes")
    training.save_base(folder / "base")
    live, losses = runs.on_two_nodes(folder, runs.train, training, device).succeeded().values[0]
    assert losses[-1] < losses[0]
    return Trained(training, device, folder, live, losses)


def assert_checks_ran_on_the_device(report, trained):
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert {statuses[name] for name in ["forward", "logits", *["witness"] * trained.training.witness]} == {"passed"}
    assert "gpu-fallback" not in [note["code"] for note in report["notes"]]


def test_one_process_and_two_ranks_write_the_live_weights(trained, cli, tmp_path):
    (alone,) = cli(*trained.words(), "-o", "alone").succeeded().json_lines()
    job = command([tmp_path] * 2, *trained.words(), "-o", "shared", before=runs.become_own_node).succeeded()
    assert_checks_ran_on_the_device(alone, trained)
    assert_checks_ran_on_the_device(job.whole.json_lines()[0], trained)
    assert files_of(tmp_path / "alone") == files_of(tmp_path / "shared")
    if trained.training.lora:
        written = {name: tensor.float() for name, tensor in tensors_on_disk(tmp_path / "alone").items()}
        assert_same_tensors(written, peft.get_peft_model_state_dict(trained.live_model()))
    else:
        written = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "alone", dtype=torch.float32).state_dict()
        assert_same_tensors(written, trained.live_model().state_dict())


def test_the_sharded_model_gives_the_live_weights_logits(trained, tmp_path):
    options = trained.options | {"device": trained.device, "dtype": "float32"}
    with torch.no_grad():
        expected = trained.live_model()(input_ids=runs.IDS[None]).logits
    job = runs.on_two_nodes(tmp_path, runs.sharded_logits, trained.checkpoint, options).succeeded()
    for logits, devices in job.values:
        assert devices == {trained.device}
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)


def test_training_goes_on_as_it_would_have(trained, tmp_path):
    weights_only = not trained.training.saves_optimizer
    options = trained.options | {"weights_only": weights_only}
    fsdp_convert.prepare_resume(trained.checkpoint, output=tmp_path / "prepared", **options)
    losses = runs.resume(trained.training, trained.folder / "base", tmp_path / "prepared", trained.device)
    known = runs.SAVED_STEP + 1 if weights_only else runs.LAST_STEP  # a fresh optimizer shows from its second loss
    assert losses[:known] == pytest.approx(trained.losses[:known], rel=0.02)


@pytest.mark.gpu
def test_a_full_gpu_is_left_alone_or_named(case, cli):
    saved = case("llama-full")
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(free - (32 << 20), dtype=torch.uint8, device="cuda")  # too little for another process
    try:
        (report,) = cli(*saved.arguments(), "--device", "cuda", "--json").succeeded().json_lines()
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert "gpu-fallback" in [note["code"] for note in report["notes"]]
    assert {check["name"]: check["status"] for check in report["checks"]}["forward"] == "passed"
