"""Teach a small chat model one answer, with TRL under FSDP on CPU ranks. It saves shards at steps 4 and 8.

torchrun --standalone --nproc-per-node 2 -m examples.train_sft RUN [--lora]
"""

import argparse

import datasets
import peft
import torch
import trl

import fsdp_convert
from examples.cpu_shim import allow_fsdp_on_cpu

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is a shard?"
ANSWER = "One rank's slice of every tensor in the model."


def train(run: str, lora: bool) -> None:
    allow_fsdp_on_cpu()
    example = {
        "prompt": [{"role": "user", "content": QUESTION}],
        "completion": [{"role": "assistant", "content": ANSWER}],
    }
    config = trl.SFTConfig(
        run,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_steps=8,
        save_steps=4,
        logging_steps=1,
        learning_rate=2e-3 if lora else 2e-4,
        per_device_train_batch_size=1,
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        BASE,
        config,
        train_dataset=datasets.Dataset.from_list([example] * 16),
        peft_config=peft.LoraConfig(r=16, lora_alpha=24, target_modules="all-linear") if lora else None,
    )
    trainer.add_callback(fsdp_convert.SaveConfigCallback(witness=True))
    trainer.train()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--lora", action="store_true", help="train a LoRA adapter, not the whole model")
    train(**vars(parser.parse_args()))
