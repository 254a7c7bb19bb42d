"""Filling a live model, whole on one device or sharded across the ranks."""

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from fsdp_convert.engine.reader import LazyReader, load_through_dcp
from fsdp_convert.errors import UsageError
from fsdp_convert.skeleton.assembly import Assembly, install, layers_of
from fsdp_convert.skeleton.blueprint import Model
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.group import Group
from fsdp_convert.tensors.lazy import Lazy, main_dtype


def choose_device(choice: str, group: Group) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU and a CUDA build of torch, and this has none. Use --device cpu.")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if group.local_size > torch.cuda.device_count():
        if choice == "cuda":
            raise UsageError(f"{group.local_size} ranks share {torch.cuda.device_count()} GPUs. Start one rank a GPU.")
        return torch.device("cpu")
    return torch.device("cuda", group.local_rank if group.size > 1 else torch.cuda.current_device())


def _shard(model: Model, device: torch.device, group: Group) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device.type == "cuda":
        torch.cuda.set_device(device)
    mesh = init_device_mesh(device.type, (group.size,))
    for unit in [*layers_of(model), model]:
        fully_shard(unit, mesh=mesh)


def load_live(
    group: Group,
    assembly: Assembly,
    choice: str,
    threads: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    tie: bool = True,
) -> Model:
    """Every rank calls this. The weights beneath any adapter take `dtype`, or else the one that most of them have."""
    model, state = assembly.build()
    device, weights = choose_device(choice, group), set(assembly.weights.values())
    dtype = dtype or main_dtype(weights) or torch.float32
    wide = () if group.size > 1 else tuple(assembly.blueprint.shared()._get_dtype_plan(dtype))
    made: dict[Lazy, torch.Tensor] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if (tensor := state.get(name)) is None:
            continue
        if tensor not in made or not tie:
            # FSDP needs one dtype in a unit, and a copy of a module must match the layers around it.
            is_own = tensor not in weights and "lora_" in name and group.size == 1 and dtype != torch.float32
            keeps = is_own or tensor.dtype not in FLOATS or any(part in name for part in wide)
            empty = torch.empty(tensor.shape, dtype=tensor.dtype if keeps else dtype, device="meta")
            made[tensor] = (
                torch.nn.Parameter(empty, old.requires_grad) if isinstance(old, torch.nn.Parameter) else empty
            )
        install(model, name, made[tensor])
    computed = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.is_meta}
    if group.size > 1:
        _shard(model, device, group)
    _allocate(model, device)
    for name, buffer in computed.items():
        install(model, name, buffer.to(device))
    distinct = {id(value): name for name, value in model.state_dict(keep_vars=True).items() if name in state}
    values = model.state_dict()
    targets = {name: values[name] for name in distinct.values()}
    reader = LazyReader({name: state[name] for name in targets}, group, threads)
    load_through_dcp(targets, reader, DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False))
    model.config.dtype = dtype
    return model


def _allocate(model: Model, device: torch.device) -> None:
    """`to_empty`, but tied parameters stay tied."""
    ties: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties.setdefault(id(parameter), []).append(name)
    model.to_empty(device=device)
    for first, *aliases in ties.values():
        for alias in aliases:
            install(model, alias, model.get_parameter(first))


def load_with_peft(
    assembly: Assembly, initialise: bool, choice: str, threads: int | None, *, in_float32: bool
) -> Model:
    """For adapters that PEFT must set up on real weights: other methods, and initialisers that change the base."""
    from fsdp_convert.skeleton.peft_model import attach

    assert assembly.adapter_config is not None
    bare = Assembly(assembly.blueprint, assembly.weights)
    model = load_live(Group(), bare, choice, threads, torch.float32 if in_float32 else None, tie=False)
    return attach(model, assembly.adapter_config, assembly.adapter_tensors, initialise)
