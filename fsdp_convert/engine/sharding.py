"""Spreading a live model's parameters over the ranks, with FSDP2."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from fsdp_convert.distributed.group import COLLECTIVE_TIMEOUT


def _mesh(device: torch.device) -> DeviceMesh:
    """The model gets a process group of its own, so that a failed forward pass leaves the other groups usable.

    Its timeout is long because NCCL kills the process when a collective times out, even an abandoned one.
    """
    process_group = dist.new_group(backend="gloo" if device.type == "cpu" else "nccl", timeout=COLLECTIVE_TIMEOUT)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return DeviceMesh.from_group(process_group, device.type)


def _uses(module: torch.nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated blocks that the model's class wants kept whole, inner ones first."""
    kinds = set(getattr(model, "_no_split_modules", None) or ())
    lists = (inner for inner in model.modules() if isinstance(inner, torch.nn.ModuleList))
    return [layer for layers in lists for layer in layers if type(layer).__name__ in kinds][::-1]


def shard(model: torch.nn.Module, device: torch.device) -> None:
    """Apply `fully_shard` to each layer and to the root. A layer that shares a parameter stays in the root's unit."""
    mesh, uses = _mesh(device), _uses(model)
    layers = [layer for layer in _layers(model) if all(uses[key] == count for key, count in _uses(layer).items())]
    whole = {parameter for parameter in model.parameters() if not parameter.ndim or not parameter.is_floating_point()}
    for unit in [*dict.fromkeys(layers), model]:
        fully_shard(unit, mesh=mesh, ignored_params=whole)
    if hasattr(model, "generate"):  # it bypasses the root's hooks when it calls an encoder or an adapter's base
        register_fsdp_forward_method(model, "generate")
