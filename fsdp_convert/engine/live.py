"""Filling a live model, whole on one device or sharded across the ranks."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.device_mesh import DeviceMesh

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, PROMPT_PREFIX
from fsdp_convert.distributed.group import COLLECTIVE_TIMEOUT, Group
from fsdp_convert.engine.devices import common_device
from fsdp_convert.engine.reader import LazyReader, alone_quietly, check_values, load_through_dcp
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.state import install
from fsdp_convert.plan.plan import Entry
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype


class _FillingPlanner(DefaultLoadPlanner):
    """torch's own, but each block is computed and checked on the CPU, so that every device gets the same values."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.entries = entries

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        target: torch.Tensor = super().resolve_tensor(read_item)
        return target if target.is_cpu else torch.empty(target.shape, dtype=target.dtype, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        check_values(self.entries[read_item.dest_index.fqn], tensor)
        if not (target := super().resolve_tensor(read_item)).is_cpu:
            target.detach().copy_(tensor)


def load_live(
    group: Group,
    spec: ModelSpec,
    choice: str,
    threads: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    tie: bool = True,
) -> torch.nn.Module:
    """Every rank calls this. The base model's weights take `dtype`, or else the one that most of them have."""
    dtype = dtype or main_dtype(set(spec.weights.values())) or torch.float32
    with group.in_step():
        model, state = _build(spec, dtype, is_sharded=group.size > 1, tie=tie)
    device = common_device(group, choice, sum(parameter.nbytes for parameter in model.parameters()) // group.size)
    with group.in_step():
        if group.size > 1:
            shard(model, device)
        _allocate(model, device)
    _fill(model, state, group, threads)
    return model


def _build(
    spec: ModelSpec, dtype: torch.dtype, *, is_sharded: bool, tie: bool
) -> tuple[torch.nn.Module, dict[str, Lazy]]:
    """The model on the meta device, with the checkpoint's ties, and the dtypes that `from_pretrained` would give."""
    model, state = spec.build(dtype)
    made: dict[Lazy, torch.Tensor] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if (tensor := state.get(name)) is None:
            if old.is_meta:
                raise ModelError(f"The checkpoint lacks {name}. Convert it, and load the output with from_pretrained.")
            continue
        if tensor not in made or not tie:
            is_parameter = isinstance(old, torch.nn.Parameter)
            if tensor.dtype not in FLOATS:
                wanted = tensor.dtype
            elif is_parameter and is_sharded:  # FSDP needs one dtype in a unit
                wanted = dtype
            elif spec.architecture.stays_float32(name, dtype):
                wanted = torch.float32
            else:  # PEFT casts the inputs of a LoRA matrix, but a copied module must match the layers around it
                wanted = torch.promote_types(tensor.dtype, old.dtype) if "lora_" in name else old.dtype
            empty = torch.empty(tensor.shape, dtype=wanted, device="meta")
            made[tensor] = torch.nn.Parameter(empty, old.requires_grad) if is_parameter else empty
        install(model, name, made[tensor])
    return model, state


def _allocate(model: torch.nn.Module, device: torch.device) -> None:
    """`to_empty`, but tied parameters stay tied, and computed buffers keep their values."""
    computed = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.is_meta}
    ties: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties.setdefault(id(parameter), []).append(name)
    model.to_empty(device=device)
    for first, *aliases in ties.values():
        for alias in aliases:
            install(model, alias, model.get_parameter(first))
    for name, buffer in computed.items():
        install(model, name, buffer.to(device))


def _fill(model: torch.nn.Module, state: dict[str, Lazy], group: Group, threads: int | None) -> None:
    held = {name: value for name, value in model.state_dict(keep_vars=True).items() if name in state}
    targets = {name: held[name].detach() for name in {id(value): name for name, value in held.items()}.values()}
    tensors = {name: cast(state[name], target.dtype) for name, target in targets.items()}
    entries = {name: Entry(name, tensors[name], 0, isinstance(held[name], torch.nn.Parameter)) for name in targets}
    with alone_quietly():
        load_through_dcp(targets, LazyReader(tensors, group, threads), _FillingPlanner(entries))


def load_with_peft(
    spec: ModelSpec, initialise: bool, choice: str, threads: int | None, *, in_float32: bool
) -> torch.nn.Module:
    """For adapters that PEFT must set up on real weights: other methods, and initialisers that change the base."""
    from fsdp_convert.libraries.peft.model import attach

    assert spec.adapter_config is not None
    # A new head is held only as the adapter's trained copy, which must also stand in for its original.
    copies = {key.removeprefix(PEFT_PREFIX).removeprefix(PROMPT_PREFIX): t for key, t in spec.adapter_tensors.items()}
    bare = ModelSpec(spec.architecture, copies | spec.weights)
    model = load_live(Group(), bare, choice, threads, torch.float32 if in_float32 else None, tie=False)
    wrapped: torch.nn.Module = attach(model, spec.adapter_config, spec.adapter_tensors, initialise)
    return wrapped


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
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh, uses = _mesh(device), _uses(model)
    layers = [layer for layer in _layers(model) if all(uses[key] == count for key, count in _uses(layer).items())]
    whole = {parameter for parameter in model.parameters() if not parameter.ndim or not parameter.is_floating_point()}
    for unit in [*dict.fromkeys(layers), model]:
        fully_shard(unit, mesh=mesh, ignored_params=whole)
    if hasattr(model, "generate"):  # it bypasses the root's hooks when it calls an encoder or an adapter's base
        register_fsdp_forward_method(model, "generate")
