"""A short, fixed input for a model, and the way to run it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.libraries.building import quietly


@dataclass(frozen=True)
class Probe:
    inputs: dict[str, Any]  # keyword arguments
    targets: torch.Tensor | None = None  # the next token at each position, if the input is real text
    method: str = "__call__"

    def outputs(self, model: torch.nn.Module, device: torch.device) -> list[torch.Tensor]:
        inputs = tree_map_only(torch.Tensor, lambda value: value.to(device), self.inputs)
        with torch.no_grad(), quietly():
            result = getattr(model, self.method)(**inputs)
        values = tree_leaves(
            list(result.values()) if hasattr(result, "values") and not torch.is_tensor(result) else result
        )
        return [value for value in values if torch.is_tensor(value) and value.ndim]

    def run(self, model: torch.nn.Module, device: torch.device) -> torch.Tensor:
        """The model's main output, such as its logits."""
        return self.outputs(model, device)[0].float().cpu()

    def loss(self, logits: torch.Tensor) -> float | None:
        if self.targets is None or logits.ndim != 3 or logits.shape[1] != len(self.targets) + 1:
            return None
        return float(torch.nn.functional.cross_entropy(logits[0, :-1], self.targets))


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
