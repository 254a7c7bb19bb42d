"""Checkpoints that transformers' Trainer leaves."""

from functools import partial
from typing import Any

import torch
import transformers as tf

from tests.training import models
from tests.training.batches import training_dataset
from tests.training.loop import LEARNING_RATE, STEPS, WEIGHT_DECAY
from tests.training.recipe import Recipe
from tests.training.starting import Start, pretrained, with_added_tokens, with_lora
from tests.training.witness import Witness


def make_trainer(model: torch.nn.Module, layout: str | None = "SHARDED_STATE_DICT", **arguments) -> tf.Trainer:
    """The Trainer of every recipe, for tests that resume one. With no `layout` it does not use FSDP."""
    defaults = {
        "output_dir": ".",
        "max_steps": STEPS,
        "save_steps": STEPS,
        "logging_steps": 1,
        "per_device_train_batch_size": 1,
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if layout:
        settings = {"version": 2, "state_dict_type": layout}
        # Older versions of accelerate fail on a declared layer class that the model lacks, as LLaVA does.
        present = {type(module).__name__ for module in model.modules()}
        if (declared := set(getattr(model, "_no_split_modules", None) or ())) - present:
            settings["transformer_layer_cls_to_wrap"] = sorted(declared & present)
        defaults |= {"fsdp": True, "fsdp_config": settings}
    return tf.Trainer(model, tf.TrainingArguments(**defaults | arguments), train_dataset=training_dataset(model))


class _RecordSaves(tf.TrainerCallback):
    """The last save is the case's truth, and each earlier one is the variant `step-N`."""

    def __init__(self, witness: Witness):
        self.witness = witness

    def on_save(self, args, state, control, optimizer, **_):
        variant = "" if state.global_step == state.max_steps else f"step-{state.global_step}"
        self.witness.record(optimizer, variant=variant, live_logits=not args.bf16)


def with_trainer(start: Start = pretrained, *, checkpoint: str = f"checkpoint-{STEPS}", **arguments) -> dict[str, Any]:
    """Train what `start` returns. `arguments` are those of `make_trainer`."""
    witness = Witness(start())
    trainer = make_trainer(witness.model, **arguments)
    trainer.add_callback(_RecordSaves(witness))
    trainer.train()
    return witness.facts(checkpoint, holds_base_weights=False)


def _bf16_base():
    return pretrained(dtype=torch.bfloat16)


def _classifier():
    return pretrained(load_as=tf.LlamaForSequenceClassification, num_labels=5)


def _resized_t5():
    return with_added_tokens(pretrained(models.t5))


def _neox_lora():
    return with_lora(pretrained(models.neox), "__train__", r=16, lora_alpha=24)


def _lora_with_added_tokens():
    return with_lora(with_added_tokens(pretrained()), modules_to_save=["embed_tokens", "lm_head"])


def _lora_on_bf16_base():
    return with_lora(_bf16_base(), target_modules="all-linear")


RECIPES = [
    Recipe("llama-full", with_trainer),
    # Steps 4, 8 and 12, which sort differently as text.
    Recipe("run-folder", partial(with_trainer, checkpoint="run", output_dir="run", max_steps=12, save_steps=4)),
    Recipe("llama-mixed-precision", partial(with_trainer, _bf16_base, bf16=True)),
    Recipe("llama-full-state-dict", partial(with_trainer, layout="FULL_STATE_DICT")),
    Recipe("qwen-tied", partial(with_trainer, partial(pretrained, models.tied_qwen2))),
    Recipe("neox-full", partial(with_trainer, partial(pretrained, models.neox))),
    Recipe("t5-added-tokens", partial(with_trainer, _resized_t5)),
    Recipe("mixtral", partial(with_trainer, partial(pretrained, models.mixtral))),
    Recipe("classifier-full", partial(with_trainer, _classifier)),
    Recipe("llava", partial(with_trainer, partial(pretrained, models.llava))),
    Recipe("neox-lora-train", partial(with_trainer, _neox_lora), "adapter"),
    Recipe("lora-added-tokens", partial(with_trainer, _lora_with_added_tokens), "adapter"),
    Recipe("lora-bf16-base", partial(with_trainer, _lora_on_bf16_base), "adapter"),
]
