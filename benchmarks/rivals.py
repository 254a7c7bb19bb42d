"""The usual ways to convert, as their users write them: `python -m benchmarks.rivals NAME PATH...`.

Each imports only what it needs, since start-up is part of its time.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BLOCK_BYTES = 2 << 20


def torch_save(shards: str, out: str) -> None:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    Path(out).mkdir()
    dcp_to_torch_save(shards, Path(out) / "model.pt")


def by_hand(shards: str, base: str, out: str) -> None:
    import torch.distributed.checkpoint as dcp
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=shards, no_dist=True)
    model.load_state_dict(state["model"])
    model.save_pretrained(out)


def peft_merge(adapter: str, base: str, out: str) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


def merge_then_quantize(shards: str, base: str, out: str) -> None:
    (merged := Path(out, "merged")).mkdir(parents=True)
    subprocess.run([Path(sys.executable).with_name("accelerate"), "merge-weights", shards, merged], check=True)
    shutil.copy(Path(base, "config.json"), merged)

    from llmcompressor import model_free_ptq

    model_free_ptq(merged, Path(out, "fp8"), scheme="FP8_BLOCK", ignore=["re:.*embed_in", "embed_out", "lm_head"])


def bare(shards: str, out: str) -> None:
    """The limit that the disk sets: read every shard file, and meanwhile write half as many bytes."""
    files = sorted(Path(shards).glob("*.distcp"))
    Path(out).mkdir()

    def read() -> None:
        buffer = bytearray(_BLOCK_BYTES)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def write() -> None:
        block = os.urandom(_BLOCK_BYTES)
        with Path(out, "bytes").open("wb", buffering=0) as file:
            for _ in range(sum(path.stat().st_size for path in files) // 2 // _BLOCK_BYTES):
                file.write(block)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(2) as pool:
        for done in [pool.submit(read), pool.submit(write)]:
            done.result()


if __name__ == "__main__":
    rivals = (torch_save, by_hand, peft_merge, merge_then_quantize, bare)
    {rival.__name__: rival for rival in rivals}[sys.argv[1]](*sys.argv[2:])
