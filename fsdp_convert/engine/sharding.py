"""Spreading a live model's parameters over the ranks, with FSDP2."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from fsdp_convert.libraries.assembly import layers_of
from fsdp_convert.libraries.transformers.blueprint import Model


def _mesh(device: torch.device) -> DeviceMesh:
    if device.type == "cpu":  # the caller's own process group may be NCCL's alone
        return DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
    torch.cuda.set_device(device)
    return init_device_mesh("cuda", (dist.get_world_size(),))


def _uses(module: torch.nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def shard(model: Model, device: torch.device) -> None:
    """Each layer is a unit, unless it shares a parameter with the rest of the model: those stay with the root."""
    mesh, uses = _mesh(device), _uses(model)
    layers = [layer for layer in layers_of(model) if all(uses[key] == count for key, count in _uses(layer).items())]
    whole = {parameter for parameter in model.parameters() if not parameter.ndim or not parameter.is_floating_point()}
    for unit in [*dict.fromkeys(layers), model]:
        fully_shard(unit, mesh=mesh, ignored_params=whole)
    if hasattr(model, "generate"):  # it calls an encoder, or the model beneath an adapter, past the root's hooks
        register_fsdp_forward_method(model, "generate")
