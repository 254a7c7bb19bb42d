"""Checkpoints in verl's layout: every rank passes its own DTensors to `torch.save`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tests.training import loop, models
from tests.training.recipe import Recipe
from tests.training.recipes.dcp import llama_for_tp
from tests.training.starting import Start, pretrained
from tests.training.witness import Witness

CHECKPOINT = f"global_step_{loop.STEPS}"


def with_verl(start: Start = pretrained, shard: loop.Shard = loop.fsdp) -> dict[str, Any]:
    witness = Witness(start())
    optimizer = loop.shard_and_train(witness.model, shard)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)
    actor, rank, world_size = Path(CHECKPOINT, "actor"), dist.get_rank(), dist.get_world_size()
    actor.mkdir(parents=True, exist_ok=True)
    parts = {
        "model": witness.model.state_dict(),
        "optim": optimizer.state_dict(),  # Keyed by parameter index, with no names.
        "extra_state": {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}},
    }
    for name, state in parts.items():
        torch.save(state, actor / f"{name}_world_size_{world_size}_rank_{rank}.pt")
    if rank == 0:
        witness.twin.config.save_pretrained(actor / "huggingface")
        witness.twin.generation_config.save_pretrained(actor / "huggingface")
        models.tokenizer().save_pretrained(actor / "huggingface")
        (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": world_size}))
        Path("latest_checkpointed_iteration.txt").write_text(str(loop.STEPS))
    witness.record(optimizer)
    return witness.facts(CHECKPOINT)


RECIPES = [
    Recipe("verl-full", with_verl),
    Recipe("verl-tp", partial(with_verl, llama_for_tp, loop.fsdp_over_tp), world_size=4),
]
