"""Short bfloat16 runs of Trainer under FSDP, on two ranks that may share one GPU."""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import fsdp_convert
from examples.cpu_shim import allow_fsdp_on_cpu
from tests.distributed.launcher import launch
from tests.training import models

SAVED_STEP, LAST_STEP, ALPHA = 2, 4, 24
IDS = torch.arange(4, 28)
_RANK = 64  # bitsandbytes keeps 8-bit state only for tensors of 4,096 values or more
_SIZES = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes quantises in blocks of 64


@dataclasses.dataclass(frozen=True)
class Training:
    name: str
    fsdp: int
    family: Callable[..., tf.PreTrainedModel] = models.tied_llama
    lora: bool = False
    four_bit: bool = False
    optimizer: str = "adamw_torch"
    witness: bool = False

    @property
    def saves_optimizer(self) -> bool:
        """FSDP1 raises an error when it gathers the state of bitsandbytes' optimizers."""
        return "bnb" not in self.optimizer

    def save_base(self, folder: Path) -> None:
        self.family(**_SIZES).bfloat16().save_pretrained(folder)
        models.tokenizer().save_pretrained(folder)

    def model(self, base: Path) -> torch.nn.Module:
        """As the training script builds it."""
        loading: dict[str, Any] = {"dtype": torch.float32}
        if self.four_bit:
            storage = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
            four_bit = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **storage)
            loading = {"dtype": torch.bfloat16, "quantization_config": four_bit}
        model = tf.AutoModelForCausalLM.from_pretrained(base, **loading)
        if not self.lora:
            return model
        torch.manual_seed(0)
        config = peft.LoraConfig(r=_RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config, autocast_adapter_dtype=not self.four_bit)

    def trainer(self, base: Path, output: Path, device: str, **arguments: Any) -> tf.Trainer:
        """Every sample is the same, so that the losses do not depend on the number of ranks."""
        settings = tf.TrainingArguments(
            str(output),
            max_steps=LAST_STEP,
            save_steps=SAVED_STEP,
            logging_steps=1,
            per_device_train_batch_size=1,
            learning_rate=3e-3,
            optim=self.optimizer,
            bf16=True,
            use_cpu=device == "cpu",
            report_to="none",
            disable_tqdm=True,
            **arguments,
        )
        return tf.Trainer(self.model(base), settings, train_dataset=[{"input_ids": IDS, "labels": IDS}] * 16)


def on_two_nodes(folder: Path, function: Callable, *args: Any) -> Any:
    """Call a function on two ranks, as torchrun would on two nodes with one device each."""
    return launch([folder] * 2, _as_own_node, function, args)


def _as_own_node(function: Callable, args: tuple) -> Any:
    become_own_node()
    return function(*args)


def become_own_node() -> None:
    """NCCL refuses two ranks of one host on one GPU, so each gets a host id of its own, and they talk over loopback."""
    network = {"NCCL_HOSTID": f"node{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    os.environ.update(network, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def _losses(trainer: tf.Trainer) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class _KeepLiveWeights(tf.TrainerCallback):
    def __init__(self, trainer: tf.Trainer) -> None:
        self.trainer, self.weights = trainer, {}

    def on_save(self, args, state, control, **_):
        if state.global_step == SAVED_STEP:
            options = StateDictOptions(full_state_dict=True)
            gathered = get_model_state_dict(self.trainer.model_wrapped, options=options)
            self.weights = {name: tensor.cpu().clone() for name, tensor in gathered.items()}


def train(training: Training, device: str) -> tuple[dict[str, torch.Tensor], list[float]]:
    """On each rank: train `base` into `run`. Returns the live weights at the saved step, and every step's loss."""
    if device == "cpu":
        allow_fsdp_on_cpu()
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP1 takes accelerate's `cpu:0` for another device
    sharding = {"version": training.fsdp, "state_dict_type": "SHARDED_STATE_DICT"}
    if training.fsdp == 1:  # every rank loads the base itself, since CPU ranks cannot broadcast it
        sharding |= {"sync_module_states": False, "cpu_ram_efficient_loading": False}
    trainer = training.trainer(Path("base"), Path("run"), device, fsdp=True, fsdp_config=sharding)
    trainer.add_callback(live := _KeepLiveWeights(trainer))
    if training.witness:
        trainer.add_callback(fsdp_convert.SaveConfigCallback(witness=True))
    if not training.saves_optimizer:
        sys.modules[tf.Trainer.__module__].save_fsdp_optimizer = lambda *_: None
    trainer.train()
    assert torch.distributed.get_backend() == ("gloo" if device == "cpu" else "nccl")
    return live.weights, _losses(trainer)


def resume(training: Training, base: Path, prepared: Path, device: str) -> list[float]:
    """Go on without FSDP, and return every step's loss."""
    trainer = training.trainer(base, prepared.with_name("resumed"), device)
    trainer.train(resume_from_checkpoint=str(prepared))
    return _losses(trainer)


def sharded_logits(checkpoint: Path, options: dict[str, Any]) -> tuple[torch.Tensor, set[str]]:
    """On each rank: the logits of `load_model`, and the kinds of device that hold its sharded parameters."""
    model = fsdp_convert.load_model(checkpoint, **options)
    shards = [parameter.to_local() for parameter in model.parameters()]
    with torch.no_grad():
        logits = model(input_ids=IDS[None].to(shards[0].device)).logits
    return logits.float().cpu(), {shard.device.type for shard in shards}
