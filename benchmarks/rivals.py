"""The usual ways to convert, as their users write them: `python -m benchmarks.rivals NAME PATH...`.

Each imports only what it needs, since start-up is part of its time.
"""

import sys
from pathlib import Path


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


if __name__ == "__main__":
    {rival.__name__: rival for rival in (torch_save, by_hand, peft_merge)}[sys.argv[1]](*sys.argv[2:])
