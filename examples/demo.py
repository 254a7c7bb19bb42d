"""Train a LoRA adapter under FSDP, convert its shards, and check the result against the live model.

python -m examples.demo [FOLDER]
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import load_file

from examples.train_lora import BASE, LORA_ALPHA, STEPS

# Relative to the largest logit. Room for fp32 sums taken in another order, and far below what training changes.
TOLERANCE = 1e-5

TORCHRUN = ("torchrun", "torch.distributed.run")
FSDP_CONVERT = ("fsdp-convert", "fsdp_convert")


def run(program: tuple[str, str], *words: object) -> None:
    """Show a command as a user types it, and run its module, which needs no activated environment."""
    (name, module), arguments = program, [str(word) for word in words]
    print(f"$ {shlex.join([name, *arguments])}", flush=True)
    if subprocess.run([sys.executable, "-m", module, *arguments], check=False).returncode:
        sys.exit(f"{name} failed")


@torch.no_grad()
def compare(adapter: Path, probe_file: Path) -> None:
    probe = load_file(probe_file)

    def error(model: torch.nn.Module) -> float:
        return (model.eval()(probe["input_ids"]).logits - probe["logits"]).abs().max().item()

    base = tf.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    without_adapter = error(base)
    with_adapter = error(peft.PeftModel.from_pretrained(base, str(adapter)))
    print("largest difference from the live model's logits")
    print(f"  base alone       {without_adapter:.2e}")
    print(f"  base + adapter   {with_adapter:.2e}")

    allowed = TOLERANCE * probe["logits"].abs().max().item()
    if not with_adapter <= allowed:
        sys.exit("The converted adapter does not give the live model's logits.")
    if not without_adapter > 10 * allowed:
        sys.exit("Training changed too little for this comparison to prove anything.")
    print("The converted adapter gives the live model's logits.")


def demo(folder: Path) -> None:
    run_folder, adapter = folder / "run", folder / "adapter"
    print("1. Train with FSDP on two CPU ranks")
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(TORCHRUN, *launch, "-m", "examples.train_lora", run_folder)

    print("\n2. Convert the shards")
    checkpoint = run_folder / f"checkpoint-{STEPS}"
    run(FSDP_CONVERT, checkpoint, "--base", BASE, "--peft", "--lora-alpha", LORA_ALPHA, "-o", adapter)

    print("\n3. Load the result with PEFT")
    compare(adapter, run_folder / "probe.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder in which to keep the files")
    kept = parser.parse_args().folder
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-demo-") as scratch:
        demo(kept or Path(scratch))
