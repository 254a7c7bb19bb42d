"""A hand-written FSDP training loop, as in scripts that use no trainer."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.training.batches import training_batch

STEPS = 2
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.1

Shard = Callable[[torch.nn.Module], None]


def fsdp(model: torch.nn.Module, mesh: DeviceMesh | None = None) -> None:
    """One unit for each transformer layer, and one for the rest."""
    if mesh is None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    for layer in _layers(model):
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def hsdp(model: torch.nn.Module) -> None:
    fsdp(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp_over_tp(model: torch.nn.Module) -> None:
    """A Llama with two key-value heads, on a 2 x 2 mesh."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    for layer in _layers(model):
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        # The MLP's halves are unequal, which only a DTensor can tell the next layer.
        plan |= {f"mlp.{name}_proj": ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        parallelize_module(layer, mesh["tp"], plan)
    fsdp(model, mesh["fsdp"])


def adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int = STEPS) -> None:
    batch = training_batch(model)
    model.train()
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def shard_and_train(model: torch.nn.Module, shard: Shard = fsdp) -> torch.optim.AdamW:
    shard(model)
    optimizer = adamw(model)
    train(model, optimizer)
    return optimizer


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for module in model.modules() if isinstance(module, torch.nn.ModuleList) for layer in module]
