"""Apply a table to tensors in memory."""

from pathlib import Path
from types import SimpleNamespace

import torch

from fsdp_convert.checkpoint.skip_reasons import SkippedTensors
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.key_mappings.renaming import apply_mapping
from fsdp_convert.tensors.lazy import InMemory

SETTINGS = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}


def numbered(*shape: int) -> torch.Tensor:
    """No two elements are equal, and they are not 8-bit codes."""
    return (torch.arange(torch.Size(shape).numel()) * 0.37 + 0.011).reshape(shape)


def renamed(state: dict, file: Path | None = None, model_names=(), **settings):
    tensors = {key: InMemory(value) for key, value in state.items()}
    config, skipped, notes = SimpleNamespace(**SETTINGS | settings), SkippedTensors(), Notes()
    results = apply_mapping(tensors, config, dict.fromkeys(model_names, ()), file, skipped, notes)
    sources = {node for tensor in results.values() for node in tensor.nodes()}
    assert set(tensors.values()) - sources == skipped.keys()
    return SimpleNamespace(tensors=results, notes=notes)


def values(result) -> dict[str, torch.Tensor]:
    return {name: tensor.read() for name, tensor in result.tensors.items()}
