"""A short, fixed input for a model, the way to run it, and whose fault it is if that fails."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.libraries.building import quietly


class CannotRun(Exception):
    """The model's own code fails on this machine, or memory is short. That is no fault of the conversion."""


def call_library(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the model's own code, or an operation that it asked for. `arose_in_library` looks for this frame."""
    return function(*args, **kwargs)


def arose_in_library(error: Exception) -> bool:
    """Whether an error came from beneath `call_library`, and not from code of ours that the library called in turn."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    ours = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("fsdp_convert.")]
    return bool(ours) and ours[-1].f_code is call_library.__code__


@dataclass(frozen=True)
class ExampleInput:
    inputs: dict[str, Any]  # keyword arguments
    targets: torch.Tensor | None = None  # the next token at each position, if the input is real text
    method: str = "__call__"
    text_tokens: int = 0  # how many tokens of real text it holds

    def outputs(self, model: torch.nn.Module, device: torch.device) -> list[torch.Tensor]:
        inputs = tree_map_only(torch.Tensor, lambda value: value.to(device), self.inputs)
        with torch.no_grad(), quietly():
            result = call_library(getattr(model, self.method), **inputs)
        values = tree_leaves(
            list(result.values()) if hasattr(result, "values") and not torch.is_tensor(result) else result
        )
        return [value for value in values if torch.is_tensor(value) and value.ndim]

    def run(self, model: torch.nn.Module, device: torch.device) -> torch.Tensor:
        """The model's main output, such as its logits."""
        if not (outputs := self.outputs(model, device)):
            raise CannotRun("it returns no tensor for this input")
        return outputs[0].float().cpu()

    def loss(self, logits: torch.Tensor) -> float | None:
        if self.targets is None or logits.ndim != 3 or logits.shape[1] != len(self.targets) + 1:
            return None
        if self.targets.max() >= logits.shape[2]:  # it predicts another vocabulary than it reads
            return None
        return float(torch.nn.functional.cross_entropy(logits[0, :-1], self.targets))


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
