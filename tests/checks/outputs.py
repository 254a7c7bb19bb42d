"""Folders to verify: made by fsdp-convert or by other tools, then spoilt on purpose."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import fsdp_convert
from tests.training.case import Case, Tensors
from tests.training.synthetic import write_trainer_checkpoint

QUERY, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"


def told(case: Case) -> dict[str, Any]:
    """What the checkpoint cannot tell."""
    return {"base": case.base} | ({"lora_alpha": case.lora["lora_alpha"]} if case.lora else {})


def convert(case: Case, output: Path, **options) -> fsdp_convert.Report:
    return fsdp_convert.convert(case.checkpoint, output=output, **told(case) | options)


def verify(case: Case, folder: Path, **options) -> fsdp_convert.VerifyReport:
    return fsdp_convert.verify(folder, against=case.checkpoint, **told(case) | options)


def saved_by_transformers(case: Case, parent: Path, part: str = "model") -> Path:
    """A copy of what `save_pretrained` wrote from the live model."""
    return shutil.copytree(case.truth / part, parent / f"stock-{part}")


def saved_in(dtype: torch.dtype, case: Case, parent: Path) -> Path:
    case.load(case.truth / "model").to(dtype).save_pretrained(parent / "rounded")
    return parent / "rounded"


def checkpoint_of(weights: Tensors, parent: Path) -> Path:
    return write_trainer_checkpoint(weights, parent / "checkpoint-1")


def edit_weights(folder: Path, edit: Callable[[Tensors], object]) -> None:
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


def edit_json(file: Path, **fields) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def passed(report: fsdp_convert.Report | fsdp_convert.VerifyReport) -> dict[str, str]:
    return {check.name: check.detail for check in report.checks if check.status == "passed"}


def noted(report: fsdp_convert.Report | fsdp_convert.VerifyReport, kind: str = "warning") -> str:
    return "\n".join(note.text for note in report.notes if note.kind == kind)
