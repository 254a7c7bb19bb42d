"""Read a checkpoint into memory, with no model and no output, and make the small ones that tests damage."""

import json
from pathlib import Path

import torch

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.run import Run
from fsdp_convert.skeleton.skeleton import raw_skeleton
from tests.training.synthetic import write_trainer_checkpoint

Tensors = dict[str, torch.Tensor]


def opened(path: Path, **options) -> tuple[Checkpoint, Notes]:
    choice = Run().open_one_step(path, SourceOptions(**options))
    return choice.checkpoint(), choice.notes


def read(path: Path, **options) -> Tensors:
    """The weights under the names that `load_state_dict` takes, with their checksums verified."""
    values = {}
    for name, tensor in raw_skeleton(*opened(path, **options)).weights.items():
        values[name] = tensor.read()
        tensor.release_all()
    return values


def weights(seed: int = 0) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.weight": (7, 5), "block.weight": (5, 2, 3), "block.bias": (2,), "block.scale": ()}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write_step(run: Path, step: int, **trainer_state) -> Path:
    """A Trainer checkpoint that holds `weights(step)`."""
    folder = write_trainer_checkpoint(weights(step), run / f"checkpoint-{step}")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, **trainer_state}))
    return folder


def texts(notes) -> str:
    return "\n".join(f"{note.kind}: {note.text}" for note in notes)
