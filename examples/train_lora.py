"""Fine-tune a LoRA adapter with Trainer under FSDP on CPU ranks, and leave a sharded checkpoint.

    torchrun --standalone --nproc-per-node 2 -m examples.train_lora RUN

RUN/checkpoint-3 is what any such run leaves. RUN/probe.safetensors holds an input and the live model's logits.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import save_file

from examples.cpu_shim import allow_fsdp_on_cpu

BASE = "EleutherAI/pythia-70m"
LORA_ALPHA = 24
STEPS = 3
TEXT = "Each rank keeps one slice of every tensor, and no rank ever holds the whole model."


def train(run: Path) -> None:
    allow_fsdp_on_cpu()
    tf.set_seed(0)
    input_ids = tf.AutoTokenizer.from_pretrained(BASE)(TEXT, return_tensors="pt").input_ids
    base = tf.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=LORA_ALPHA, task_type="CAUSAL_LM"))
    arguments = tf.TrainingArguments(
        str(run),
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        use_cpu=True,
        max_steps=STEPS,
        save_steps=STEPS,
        logging_steps=1,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        report_to="none",
    )
    trainer = tf.Trainer(model, arguments, train_dataset=[{"input_ids": input_ids[0], "labels": input_ids[0]}] * 16)
    trainer.train()

    with torch.no_grad():
        logits = trainer.model.eval()(input_ids).logits
    if trainer.is_world_process_zero():
        save_file({"input_ids": input_ids, "logits": logits}, run / "probe.safetensors")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder for Trainer's checkpoints")
    train(parser.parse_args().run)
