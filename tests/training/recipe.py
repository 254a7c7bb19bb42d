"""How a case is made."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from tests.training.ranks import run_on_ranks


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`script` runs on every rank in the case's empty folder, and returns `Witness.facts`. It must be picklable."""

    name: str
    script: Callable[[], dict[str, Any]]
    kind: Literal["model", "adapter", "raw"] = "model"
    world_size: int = 3

    def make(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        # The same checkpoints on every machine: accelerate would pick GPUs where it saw any.
        facts, *_ = run_on_ranks(self.world_size, _seeded, self.script, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
        (folder / "case.json").write_text(json.dumps(facts | {"world_size": self.world_size}, indent=2))


def _seeded(script: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    torch.manual_seed(0)  # New heads, tokens and adapters must start alike on all ranks.
    return script()
