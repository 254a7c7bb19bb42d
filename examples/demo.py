"""Run the walkthrough: train with TRL under FSDP, convert the shards, check the result and ask it a question.

python -m examples.demo [FOLDER]
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from examples.train_sft import ANSWER, BASE, QUESTION

TORCHRUN = ("torchrun", "torch.distributed.run")
FSDP_CONVERT = ("fsdp-convert", "fsdp_convert")


def run(program: tuple[str, str], *words: object) -> None:
    """Show a command as a user types it, and run its module, which needs no activated environment."""
    (name, module), arguments = program, [str(word) for word in words]
    print(f"$ {shlex.join([name, *arguments])}", flush=True)
    if subprocess.run([sys.executable, "-m", module, *arguments], check=False).returncode:
        sys.exit(f"{name} failed")


def ask(model: str) -> str:
    chat = transformers.pipeline("text-generation", model, device="cpu")
    [result] = chat([{"role": "user", "content": QUESTION}], max_new_tokens=20, do_sample=False)
    return result["generated_text"][-1]["content"]


def demo(folder: Path) -> None:
    run_folder, model = folder / "run", folder / "model"
    print("1. Train with FSDP on two CPU ranks")
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(TORCHRUN, *launch, "-m", "examples.train_sft", run_folder)

    print("\n2. Convert the last step")
    run(FSDP_CONVERT, run_folder, "-o", model)

    print("\n3. Compare the result with the shards")
    run(FSDP_CONVERT, "verify", model, "--against", run_folder)

    print(f"\n4. Ask: {QUESTION}")
    before, after = ask(BASE), ask(str(model))
    print(f"base        {before}\nconverted   {after}")
    if after != ANSWER:
        sys.exit("The converted model does not give the answer that it was trained on.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder in which to keep the files")
    kept = parser.parse_args().folder
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-demo-") as scratch:
        demo(kept or Path(scratch))
