"""Runs on three ranks that save half way and go on, and their continuation by the Python that the summary prints."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf
from accelerate import Accelerator, FullyShardedDataParallelPlugin

from tests.training import loop, models
from tests.training.batches import training_dataset
from tests.training.case import Tensors
from tests.training.ranks import run_on_ranks
from tests.training.recipe import Recipe
from tests.training.recipes.accelerator import make_scheduler
from tests.training.recipes.trainer import make_trainer, with_trainer
from tests.training.starting import Start, pretrained, with_added_tokens, with_lora
from tests.training.witness import Witness, gathered

HALF, END = 2, 4
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Counter:
    """What a script registers for checkpointing."""

    def __init__(self, count: int = 0):
        self.count = count

    def state_dict(self) -> dict[str, int]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.count = state["count"]


def make_accelerator(layout: str | None) -> Accelerator:
    wrapping = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    plugin = FullyShardedDataParallelPlugin(state_dict_type=layout, **wrapping) if layout else None
    # Otherwise the schedule would advance once for each rank.
    return Accelerator(cpu=True, fsdp_plugin=plugin, step_scheduler_with_optimizer=False)


def alone(function: Callable, *args, cwd: Path) -> Any:
    """Call a function in a process of its own, since an Accelerator's state is global, with no process group."""
    return run_on_ranks(1, _without_group, function, args, cwd=cwd, env=ON_CPU)[0]


def _without_group(function: Callable, args: tuple) -> Any:
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    return function(*args)


def _advance(model: torch.nn.Module, optimizer: Any, scheduler: Any) -> None:
    for _ in range(HALF):
        loop.train(model, optimizer, steps=1)
        scheduler.step()


def _with_accelerator(start: Start) -> dict[str, Any]:
    witness, accelerator = Witness(start()), make_accelerator("SHARDED_STATE_DICT")
    optimizer = loop.adamw(witness.model)
    prepared = accelerator.prepare(witness.model, optimizer, make_scheduler(optimizer))
    accelerator.register_for_checkpointing(Counter(41))
    _advance(*prepared)
    accelerator.save_state(f"step_{HALF}")
    _advance(*prepared)
    witness.record()
    return witness.facts(f"step_{HALF}")


def _tied():
    return pretrained(models.tied_llama)


def _lora():
    return with_lora(pretrained(models.tied_llama), "__train__")


def _lora_classifier():
    return with_lora(pretrained(load_as=tf.LlamaForSequenceClassification, num_labels=5), task_type="SEQ_CLS")


def _lora_with_added_tokens():
    return with_lora(with_added_tokens(pretrained()), modules_to_save=["embed_tokens", "lm_head"])


_with_trainer = partial(with_trainer, checkpoint=f"checkpoint-{HALF}", max_steps=END, save_steps=HALF)

TRAINER_FULL = Recipe("resume-trainer-full", partial(_with_trainer, _tied))
TRAINER_LORA = Recipe("resume-trainer-lora", partial(_with_trainer, _lora), "adapter")
TRAINER_CLASSIFIER = Recipe("resume-trainer-classifier", partial(_with_trainer, _lora_classifier), "adapter")
TRAINER_TOKENS = Recipe("resume-trainer-tokens", partial(_with_trainer, _lora_with_added_tokens), "adapter")
TRAINER_VISION = Recipe("resume-trainer-vision", partial(_with_trainer, partial(pretrained, models.llava)))
ACCELERATE_FULL = Recipe("resume-accelerate-full", partial(_with_accelerator, _tied))
ACCELERATE_LORA = Recipe("resume-accelerate-lora", partial(_with_accelerator, _lora), "adapter")


def finish(lines: list[str], layout: str | None = None) -> Tensors:
    """Run the lines, with what they leave to the reader filled in, to the end of training. Returns the weights."""
    names: dict[str, Any] = {"json": json, "peft": peft, "torch": torch, "transformers": tf}
    is_trainer = any("Trainer(" in line for line in lines)
    if is_trainer:
        example = models.llama()
        names["args"] = make_trainer(example, layout, max_steps=END, save_strategy="no").args
    else:
        names |= {"accelerator": make_accelerator(layout), "YourScheduler": make_scheduler}
        names["accelerator"].register_for_checkpointing(counter := Counter())
    names["YourOptimizer"] = torch.optim.AdamW
    for line in lines:
        if "Trainer(" in line:
            names["dataset"] = training_dataset(names["model"])
        exec(line, names)
    if not is_trainer:
        if "optimizer" in names:
            assert counter.count == 41
        else:
            optimizer = loop.adamw(names["model"])
            names |= {"optimizer": optimizer, "scheduler": make_scheduler(optimizer)}
        _advance(names["model"], names["optimizer"], names["scheduler"])
    return gathered(names["model"].state_dict())
