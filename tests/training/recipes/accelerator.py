"""Checkpoints that a loop on accelerate's Accelerator leaves."""

from functools import partial
from typing import Any

import peft
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

from tests.training import loop, models
from tests.training.recipe import Recipe
from tests.training.starting import Start, pretrained, with_lora
from tests.training.witness import Witness

CHECKPOINT = f"step_{loop.STEPS}"


def make_accelerator(layout: str = "SHARDED_STATE_DICT") -> Accelerator:
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=layout, auto_wrap_policy="transformer_based_wrap"
    )
    return Accelerator(cpu=True, fsdp_plugin=plugin)


def make_scheduler(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)


def _prepare_and_train(accelerator: Accelerator, model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = loop.adamw(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, make_scheduler(optimizer))
    for _ in range(loop.STEPS):
        loop.train(model, optimizer, steps=1)
        scheduler.step()
    return optimizer


def with_save_state(start: Start = pretrained, shard: loop.Shard | None = None) -> dict[str, Any]:
    """Train what `start` returns, sharded by accelerate unless `shard` is given."""
    witness, accelerator = Witness(start()), make_accelerator()
    if shard:
        shard(witness.model)
    optimizer = _prepare_and_train(accelerator, witness.model)
    accelerator.save_state(CHECKPOINT)
    witness.record(optimizer)
    return witness.facts(CHECKPOINT)


def _per_rank_files() -> dict[str, Any]:
    witness, accelerator = Witness(pretrained()), make_accelerator()
    optimizer = _prepare_and_train(accelerator, witness.model)
    plugin = accelerator.state.fsdp_plugin
    save_fsdp_model(plugin, accelerator, witness.model, CHECKPOINT, use_dcp=False)
    save_fsdp_optimizer(plugin, accelerator, optimizer, witness.model, CHECKPOINT, use_dcp=False)
    witness.record(optimizer)
    return witness.facts(CHECKPOINT)


def _two_models() -> dict[str, Any]:
    first = Witness(pretrained())
    second = Witness(models.randomized(models.llama(), seed=1))
    accelerator = make_accelerator()
    optimizers = [_prepare_and_train(accelerator, witness.model) for witness in (first, second)]
    accelerator.save_state(CHECKPOINT)
    first.record(optimizers[0])
    second.record(optimizers[1], variant="1")
    return first.facts(CHECKPOINT) | {"variants": second.variants}


def _two_adapters() -> dict[str, Any]:
    model = with_lora(pretrained())
    frozen = peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", init_lora_weights=False)
    model.add_adapter("reference", frozen)
    model.set_adapter("default")
    witness, accelerator = Witness(model), make_accelerator()
    optimizer = _prepare_and_train(accelerator, model)
    accelerator.save_state(CHECKPOINT)
    witness.record(optimizer)
    witness.twin.set_adapter("reference")
    witness.record(variant="reference", live_logits=False)
    witness.twin.set_adapter("default")
    return witness.facts(CHECKPOINT)


def _lora_after_sft():
    pretrained(models.neox)
    tuned = pretrained(lambda: models.randomized(models.neox(), seed=1), folder="base_sft")
    return with_lora(tuned, "__train__", r=16, lora_alpha=24)


RECIPES = [
    # accelerate's own wrapping puts DeBERTa's two tied biases in different units, which FSDP refuses.
    Recipe("deberta-mlm-save-state", partial(with_save_state, partial(pretrained, models.deberta), loop.fsdp)),
    Recipe("neox-lora-train-save-state", partial(with_save_state, _lora_after_sft), "adapter"),
    Recipe("lora-two-adapters", _two_adapters, "adapter"),
    Recipe("two-models-save-state", _two_models),
    Recipe("llama-per-rank-bin", _per_rank_files),
]
