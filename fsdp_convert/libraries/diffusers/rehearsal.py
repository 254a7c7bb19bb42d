"""Running a model without its weights, to see how far an input gets."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fsdp_convert.libraries.probe import Probe
from fsdp_convert.libraries.state import install

_CONVOLUTIONS = {getattr(functional, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
MOST_ELEMENTS = 1 << 22  # of any result; an input that needs more is not a short one
_MOST_POSITIONS = 1024  # in attention


def hollow(model: torch.nn.Module) -> torch.nn.Module:
    """Give a model on the meta device parameters that take no memory. Unlike meta tensors, they have values."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        ones = torch.ones((), dtype=parameter.dtype).expand(parameter.shape)
        install(model, name, torch.nn.Parameter(ones, requires_grad=False))
    return model


class Rehearsal(TorchFunctionMode):
    """One run of a hollow model. Its linear layers and convolutions only check their input, and give zeros."""

    def __init__(self, model: torch.nn.Module, probe: Probe, deadline: float) -> None:
        """It fails once `time.thread_time()` has passed the deadline."""
        super().__init__()
        self.calls = 0  # of torch's functions
        self._deadline = deadline
        self.wanted_widths: list[int] = []  # those of the parameters in the operation that failed
        self._used: set[int] = set()
        try:
            with self:
                self.is_accepted = bool(probe.outputs(model, torch.device("cpu")))
        except Exception:
            self.is_accepted = False

    @property
    def reach(self) -> float:
        """How many parameters were used before the failure."""
        return math.inf if self.is_accepted else len(self._used)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.thread_time() > self._deadline:
            raise TimeoutError
        kwargs = kwargs or {}
        parameters = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.nn.Parameter)]
        try:
            result = _cheaply(function, args, kwargs)
        except Exception:
            self.wanted_widths = [value.shape[min(1, value.ndim - 1)] for value in parameters[:1] if value.ndim]
            raise
        self.calls += 1
        if torch.is_tensor(result):
            self._used.update(map(id, parameters))
        return result


def _cheaply(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function is functional.linear and len(args) > 1:
        inputs, weight = args[:2]
        if (inputs.shape[-1], inputs.dtype) != (weight.shape[1], weight.dtype):
            raise ValueError("the input does not fit this linear layer")
        shape = torch.Size((*inputs.shape[:-1], weight.shape[0]))
    elif function in _CONVOLUTIONS:
        if args[0].dtype != args[1].dtype:
            raise ValueError("the input does not fit this convolution")
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        shape = function(*args, **kwargs).shape
    elif (
        function is functional.scaled_dot_product_attention
        and (args[0] if args else kwargs["query"]).shape[-2] > _MOST_POSITIONS
    ):
        raise MemoryError("the input is too long")
    else:
        return function(*args, **kwargs)
    if shape.numel() > MOST_ELEMENTS:
        raise MemoryError("the input is too large")
    return torch.zeros(shape, dtype=args[1].dtype)
