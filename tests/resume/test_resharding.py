"""`--for dcp` and `--for verl`: files that FSDP2 loads on another number of ranks."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as tf
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fsdp_convert
from fsdp_convert import CheckpointError, UsageError
from fsdp_convert.plan import dcp_layout
from tests.resume.live import Live
from tests.resume.runs import ON_CPU
from tests.training import loop, models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.ranks import run_on_ranks
from tests.training.starting import with_lora
from tests.training.witness import gathered

TOLERANCE = 2e-5
STEP = "global_step_2"


def codes(report):
    return {note.code for note in report.notes}


def farthest(weights, wanted):
    return max((weights[name] - tensor).abs().max() for name, tensor in wanted.items())


def whole(folder):
    dcp_to_torch_save(folder, folder.parent.parent / "whole.pt")
    return torch.load(folder.parent.parent / "whole.pt")


class Worker:
    """One model of a verl run. Its optimizer holds the frozen parameters too."""

    def __init__(self, model):
        loop.fsdp(model)
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), loop.LEARNING_RATE, weight_decay=loop.WEIGHT_DECAY)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.7**step)

    def file(self, folder, part):
        return Path(folder, f"{part}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")

    def train(self):
        for _ in range(loop.STEPS):
            loop.train(self.model, self.optimizer, steps=1)
            self.scheduler.step()
        return gathered(self.model.state_dict())

    def save(self, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), self.file(folder, "model"))
        torch.save(self.optimizer.state_dict(), self.file(folder, "optim"))
        torch.save({"lr_scheduler": self.scheduler.state_dict()}, self.file(folder, "extra_state"))

    def load(self, folder, parts=("model", "optim", "extra_state")):
        for part in parts:
            saved = torch.load(self.file(folder, part), weights_only=False)
            owner = {"model": self.model, "optim": self.optimizer, "extra_state": self.scheduler}[part]
            owner.load_state_dict(saved.get("lr_scheduler", saved))
        return self

    def load_dcp(self, folder):
        weights, optimizer = get_state_dict(self.model, self.optimizer)
        dcp.load({"model": weights}, checkpoint_id=f"{folder}/pytorch_model_fsdp_0")
        dcp.load({"optimizer": optimizer}, checkpoint_id=f"{folder}/optimizer_0")
        set_state_dict(self.model, self.optimizer, model_state_dict=weights, optim_state_dict=optimizer)
        return self


def _one_more_step():
    workers = {
        "dcp": Worker(models.tied_llama()).load_dcp("dcp"),
        "verl": Worker(models.tied_llama()).load("verl/actor"),
        "fresh": Worker(models.tied_llama()).load("verl/actor", ["model"]),
    }
    for worker in workers.values():
        loop.train(worker.model, worker.optimizer, steps=1)
    return {name: gathered(worker.model.state_dict()) for name, worker in workers.items()}


@pytest.mark.slow
def test_a_run_of_one_process_goes_on_under_fsdp(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_layout, "_CHUNK_BYTES", 300)
    monkeypatch.setattr(dcp_layout, "_FILE_BYTES", 50_000)
    live = Live.trained(tmp_path, build=models.tied_llama).save_by_position()
    live.prepare("dcp", output=tmp_path / "dcp")
    live.prepare("verl", output=tmp_path / "verl", world_size=3)
    weights = run_on_ranks(3, _one_more_step, cwd=tmp_path, env=ON_CPU)[0]
    loop.train(live.model, live.optimizer, steps=1)
    assert_same_tensors(weights["dcp"], live.model.state_dict(), tolerance=TOLERANCE)
    assert_same_tensors(weights["verl"], live.model.state_dict(), tolerance=TOLERANCE)
    assert farthest(weights["fresh"], live.model.state_dict()) > 100 * TOLERANCE


def test_a_model_folder_becomes_small_chunks_that_convert_back(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_layout, "_CHUNK_BYTES", 1024)
    (model := models.mixtral()).save_pretrained(tmp_path / "base")
    fsdp_convert.prepare_resume(tmp_path / "base", target="dcp", output=tmp_path / "out")
    shards = tmp_path / "out/pytorch_model_fsdp_0"
    assert_same_tensors(whole(shards)["model"], model.state_dict())
    tensors = dcp.FileSystemReader(shards).read_metadata().state_dict_metadata.values()
    assert max(chunk.sizes.numel() for tensor in tensors for chunk in tensor.chunks) <= 256
    report = fsdp_convert.convert(tmp_path / "out", base=tmp_path / "base", output=tmp_path / "back", verify="tensors")
    assert ("checksums", "passed") in [(check.name, check.status) for check in report.checks]
    assert_same_tensors(tensors_on_disk(tmp_path / "back"), tensors_on_disk(tmp_path / "base"))


def test_dcp_holds_every_key_that_a_new_optimizer_asks_for(tmp_path):
    live = Live.trained(tmp_path)
    state = live.named_state()
    del state["state"]["model.norm.weight"], state["param_groups"][0]["amsgrad"]
    live.save_sharded(state).prepare("dcp")
    saved = whole(live.output / "optimizer_0")["optimizer"]
    assert saved["param_groups"][0].keys() >= {"initial_lr", *live.optimizer.param_groups[0]}
    zeros = torch.zeros_like(live.model.model.norm.weight)
    wanted = {"step": torch.tensor(0.0), "exp_avg": zeros, "exp_avg_sq": zeros}
    assert_same_tensors(saved["state"]["model.norm.weight"], wanted)


def test_a_rate_that_no_scheduler_of_torch_set_is_not_taken_for_the_peak(tmp_path):
    live = Live.trained(tmp_path).save_sharded()
    live.prepare("dcp")
    scheduler = torch.optim.lr_scheduler.LambdaLR(torch.optim.AdamW(live.model.parameters(), 3.0), lambda step: step)
    scheduler.load_state_dict(torch.load(live.output / "scheduler.pt"))
    scheduler.step()
    assert scheduler.get_last_lr() == [3.0 * (loop.STEPS + 1)]


@pytest.mark.parametrize(
    ("name", "step"), [("epoch_1", loop.STEPS), ("checkpoint_0", loop.STEPS), ("step_500", 500), ("global_step_1", 1)]
)
def test_an_epoch_or_the_number_of_a_save_is_not_taken_for_the_step(tmp_path, name, step):
    live = Live.trained(tmp_path).save_sharded()
    source = live.checkpoint.rename(tmp_path / name)
    fsdp_convert.prepare_resume(source, base=tmp_path / "base", target="trainer", output=live.output)
    assert json.loads((live.output / "trainer_state.json").read_text())["global_step"] == step
    assert torch.load(live.output / "scheduler.pt")["last_epoch"] == step


def test_more_ranks_than_rows_give_empty_shards_and_the_source_is_still_checksummed(case, tmp_path):
    saved, output = case("verl-full"), tmp_path / "run" / STEP
    options = {"base": saved.base, "target": "verl", "output": output}
    found = [fsdp_convert.prepare_resume(saved.checkpoint, world_size=n, overwrite=True, **options) for n in (1, 17)]
    assert len({report.checks[0].detail for report in found}) == 1
    last = output / "actor/model_world_size_17_rank_16.pt"
    assert torch.load(last, weights_only=False)["model.norm.weight"]._local_tensor.shape == (0,)
    with zipfile.ZipFile(last) as archive:
        assert archive.testzip() is None
    assert json.loads((output / "actor/fsdp_config.json").read_text()) == {"FSDP_version": 2, "world_size": 17}
    assert (output / "actor/huggingface/tokenizer.json").is_file()
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "2"
    assert fsdp_convert.diff(saved.checkpoint, output, raw=True).identical


def test_the_tracker_of_a_folder_that_holds_more_is_left_alone(tmp_path):
    report = Live.trained(tmp_path).save_sharded().prepare("verl", world_size=2, output=tmp_path / STEP)
    assert "verl-step-name" not in codes(report)
    assert not (tmp_path / "latest_checkpointed_iteration.txt").exists()


def test_verl_under_fsdp1_is_refused_by_name(tmp_path):
    live = Live.trained(tmp_path).save_by_position()
    (live.checkpoint / "fsdp_config.json").write_text('{"FSDP_version": 1}')
    with pytest.raises(CheckpointError, match=r"FSDP1.*--weights-only"):
        live.prepare("verl", world_size=2)
    assert "verl-step-name" in codes(live.prepare("verl", world_size=2, weights_only=True))


@pytest.mark.parametrize("options", [{"target": "verl"}, {"world_size": 2}, {"target": "verl", "world_size": 10**6}])
def test_a_world_size_goes_with_verl_alone(options):
    with pytest.raises(UsageError, match="--world-size"):
        fsdp_convert.prepare_resume("absent", **options)


def _ppo_models(has_lora):
    actor = tf.AutoModelForCausalLM.from_pretrained("base")
    critic = tf.LlamaForSequenceClassification.from_pretrained("base", num_labels=2, pad_token_id=0)
    return {"actor": Worker(with_lora(actor) if has_lora else actor), "critic": Worker(critic)}


def _unbroken(has_lora):
    torch.manual_seed(0)
    weights = {}
    for role, worker in _ppo_models(has_lora).items():
        worker.train()
        worker.save(f"run/{STEP}/{role}")
        weights[role] = worker.train()
    return weights


def _resumed(has_lora, parts):
    return {role: worker.load(f"out/{STEP}/{role}", parts).train() for role, worker in _ppo_models(has_lora).items()}


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_verl_goes_from_two_ranks_to_three_with_its_critic(cli, tmp_path, has_lora):
    models.tied_llama().save_pretrained(tmp_path / "base")
    unbroken = run_on_ranks(2, _unbroken, has_lora, cwd=tmp_path, env=ON_CPU)[0]
    torch.save({"_num_yielded": 2}, tmp_path / "run" / STEP / "data.pt")
    alpha = ["--lora-alpha", with_lora(models.llama()).active_peft_config.lora_alpha] if has_lora else []
    words = ["--base", "base", "--for", "verl", "--world-size", 3, "-o", f"out/{STEP}", *alpha]
    cli("prepare-resume", "run", *words).succeeded()
    assert torch.load(tmp_path / "out" / STEP / "data.pt") == {"_num_yielded": 2}
    resumed = run_on_ranks(3, _resumed, has_lora, ["model", "optim", "extra_state"], cwd=tmp_path, env=ON_CPU)[0]
    fresh = run_on_ranks(3, _resumed, has_lora, ["model", "extra_state"], cwd=tmp_path, env=ON_CPU)[0]
    for role, wanted in unbroken.items():
        assert_same_tensors(resumed[role], wanted, tolerance=TOLERANCE)
        assert farthest(fresh[role], wanted) > 100 * TOLERANCE
