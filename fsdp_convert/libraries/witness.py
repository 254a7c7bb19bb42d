"""The witness: a short input and what the live model made of it, recorded in training without disturbing it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from json import dumps, loads
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fsdp_convert.libraries.example_input import ExampleInput
from fsdp_convert.tensors.dtypes import HALVES

WITNESS_FILE = "live_model.witness"  # safetensors, under a name that no loader takes for weights
_COLUMNS = 1024  # of each position's logits
_TF32_EPSILON, _FLOAT8_EPSILON = 2.0**-10, 2.0**-3


@dataclass(frozen=True)
class Witness:
    example: ExampleInput
    output: torch.Tensor  # as `thinned` leaves it
    epsilon: float  # of the narrowest type that the live model computed in
    class_name: str
    adapters: list[str]  # those that were active

    def to_bytes(self) -> bytes:
        tensors = {f"input.{name}": value for name, value in self.example.inputs.items() if torch.is_tensor(value)}
        settings = {name: value for name, value in self.example.inputs.items() if not torch.is_tensor(value)}
        facts = {"settings": settings, "epsilon": self.epsilon, "class": self.class_name, "adapters": self.adapters}
        tensors |= {"output": self.output, "facts": torch.tensor(list(dumps(facts).encode()), dtype=torch.uint8)}
        return safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Witness":
        tensors = safetensors.torch.load(data)
        facts, output = loads(bytes(tensors.pop("facts").tolist())), tensors.pop("output")
        inputs = {name.removeprefix("input."): value for name, value in tensors.items()} | facts["settings"]
        return cls(ExampleInput(inputs), output, float(facts["epsilon"]), str(facts["class"]), list(facts["adapters"]))


def thinned(output: torch.Tensor) -> torch.Tensor:
    """A model's output with a row for each position, and only some of a large vocabulary's columns."""
    rows = output.reshape(-1, output.shape[-1])
    return rows[:: -(-len(rows) // _COLUMNS), :: -(-rows.shape[1] // _COLUMNS)]


def record_witness(model: torch.nn.Module, example: ExampleInput, class_name: str, adapters: list[str]) -> Witness:
    """Run the live model. A sharded model needs every rank to call this."""
    parameter = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    inputs = {
        name: value.to(parameter.dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in example.inputs.items()
    }
    with _undisturbed(model, parameter.device), _watching_dtypes(model) as dtypes:
        output = replace(example, inputs=inputs).run(model.eval(), parameter.device)
    epsilons = [torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes.intersection(HALVES))]
    if parameter.device.type != "cpu" or torch.cuda.is_initialized():  # TF32 leaves no trace in dtypes
        epsilons.append(_TF32_EPSILON)
    if any(map(_is_quantised, model.modules())):
        epsilons.append(_FLOAT8_EPSILON)
    return Witness(example, thinned(output), max(epsilons), class_name, adapters)


def _is_quantised(module: torch.nn.Module) -> bool:
    """Whether a module computes in 8 bits or fewer, which it hides behind outputs of a wider type."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return bool(libraries & {"bitsandbytes", "torchao", "transformer_engine"} or getattr(module, "is_quantized", False))


@contextmanager
def _watching_dtypes(model: torch.nn.Module) -> Iterator[set[torch.dtype]]:
    """Collect the dtypes of the modules' outputs. Autocast and FSDP's mixed precision show only there."""
    dtypes: set[torch.dtype] = set()

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        dtypes.update([output.dtype] if torch.is_tensor(output) else [])

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        yield dtypes


@contextmanager
def _undisturbed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards restore all that a forward pass can change: random state, modes, counters, buffers and sharding."""
    with ExitStack() as restore:
        restore.enter_context(torch.compiler.set_stance("force_eager"))  # a new shape would change what is compiled
        restore.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            plain = {key: value for key, value in vars(module).items() if _is_plain(key, value)}
            restore.callback(vars(module).update, plain)
            restore.callback(module._buffers.update, dict(module._buffers))
            if reshard := getattr(type(module), "reshard", None):  # FSDP2 keeps the root's parameters gathered
                restore.callback(reshard, module)
        for buffer in model.buffers():
            restore.callback(buffer.detach().copy_, buffer.detach().clone())
        try:
            yield
        except Exception:
            if reset := getattr(model, "reset_iter_state", None):  # FSDP2 still believes that it is in a forward pass
                reset()
            raise


def _is_plain(key: str, value: Any) -> bool:
    """Public attributes such as `training` or a cached length. Private ones are torch's and FSDP's to keep."""
    is_value = value is None or isinstance(value, int | float) or type(value) is torch.Tensor
    return is_value and not key.startswith("_")
