"""Apply a table to tensors in memory."""

from pathlib import Path
from types import SimpleNamespace

import torch

from fsdp_convert.skeleton.namings.choice import Renamed, apply_naming
from fsdp_convert.tensors.lazy import Held

SETTINGS = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}


def numbered(*shape: int) -> torch.Tensor:
    """No two elements are equal, and they are not 8-bit codes."""
    return (torch.arange(torch.Size(shape).numel()) * 0.37 + 0.011).reshape(shape)


def renamed(state: dict, file: Path | None = None, model_names=(), **settings) -> Renamed:
    tensors = {key: Held(value) for key, value in state.items()}
    result = apply_naming(tensors, SimpleNamespace(**SETTINGS | settings), dict.fromkeys(model_names, ()), file)
    sources = {node for tensor in result.tensors.values() for node in tensor.nodes()}
    assert {key for key, tensor in tensors.items() if tensor not in sources} == result.set_aside.keys()
    return result


def values(result: Renamed) -> dict[str, torch.Tensor]:
    return {name: tensor.read() for name, tensor in result.tensors.items()}
