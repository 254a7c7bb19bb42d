"""All that a running model needs, as data that can be sent to any rank."""

from dataclasses import dataclass, field

import torch

from fsdp_convert.libraries.architecture import Architecture, Json
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Assembly:
    architecture: Architecture
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    adapter_config: Json | None = None
    adapter_tensors: dict[str, Lazy] = field(default_factory=dict)  # as PEFT's file names them

    def build(self, dtype: torch.dtype = torch.float32) -> tuple[torch.nn.Module, dict[str, Lazy]]:
        """The model with its parameters on the meta device, and the tensor for each name of its state dict."""
        model = self.architecture.build(runnable=True, dtype=dtype)
        if self.adapter_config is None:
            return model, self.weights
        from fsdp_convert.libraries.peft.model import whole_state, wrap

        model = wrap(model, self.adapter_config)
        return model, whole_state(model, self.weights, self.adapter_tensors)

    def tensors(self) -> list[Lazy]:
        return [*self.weights.values(), *self.adapter_tensors.values()]


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside PEFT's wrapper, or the model itself."""
    get_inner = getattr(model, "get_base_model", None)
    inner: torch.nn.Module = get_inner() if get_inner else model
    return inner
