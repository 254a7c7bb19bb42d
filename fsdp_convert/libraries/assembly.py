"""All that a running model needs, as data that can be sent to any rank."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fsdp_convert.libraries.transformers.blueprint import Blueprint, Model
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Assembly:
    blueprint: Blueprint
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    adapter_config: dict[str, Any] | None = None
    adapter_tensors: dict[str, Lazy] = field(default_factory=dict)

    def build(self, dtype: torch.dtype = torch.float32) -> tuple[Model, dict[str, Lazy]]:
        """The model with its parameters on the meta device, and the tensor for each name of its state dict."""
        model = self.blueprint.build(runnable=True, dtype=dtype)
        if self.adapter_config is None:
            return model, self.weights
        from fsdp_convert.libraries.peft.model import whole_state, wrap

        model = wrap(model, self.adapter_config)
        return model, whole_state(model, self.weights, self.adapter_tensors)

    def tensors(self) -> list[Lazy]:
        return [*self.weights.values(), *self.adapter_tensors.values()]


def install(model: Model, name: str, tensor: torch.Tensor) -> None:
    """Put a tensor in the place of a parameter or buffer, as it is."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    (module._parameters if leaf in module._parameters else module._buffers)[leaf] = tensor


def layers_of(model: Model) -> list[torch.nn.Module]:
    """The repeated blocks that transformers keeps on one device, inner ones first."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    kinds = set(inner._no_split_modules or ())
    lists = (module for module in inner.modules() if isinstance(module, torch.nn.ModuleList))
    return [layer for layers in lists for layer in layers if type(layer).__name__ in kinds][::-1]
