"""Laying a state dict out as FSDP2's ranks pass it to `torch.save`: a file for each rank, of pickled DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._pytree import tree_map

from fsdp_convert.formats.meshes import Cut, owned_ranges
from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.plan.torch_layout import torch_file
from fsdp_convert.tensors.boxes import row_major
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.views import narrow

MeshNames = tuple[str, ...] | None


class _Call:
    """Pickles as a call, which the rank that loads the file makes."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def rank_meshes(world_size: int, names: MeshNames) -> list[DeviceMesh]:
    """Each rank's view of a mesh over the default process group, as the installed torch would pickle it.

    torch refuses to combine DTensors whose meshes differ in their ranks, their names or their device type. The device
    type is therefore left for the loading rank to look up.
    """
    device_type = _Call(getattr, _Call(torch.accelerator.current_accelerator, True), "type", "cpu")
    ranks, meshes = list(range(world_size)), []
    for rank in ranks:
        mesh = DeviceMesh("xla", ranks, mesh_dim_names=names)  # the one device type that needs no process group
        fields = vars(mesh)
        fields["_device_type" if "_device_type" in fields else "device_type"] = device_type
        fields |= {"_rank": rank, "_coordinate_on_dim": [rank], "_dim_group_names": ["0"]}
        fields["_dim_group_infos"] = [("ptd:0", ranks, "0")]  # where torch 2.7 keeps the group
        meshes.append(mesh)
    return meshes


def rank_file(path: str, state: dict[str, Any], sharded: dict[Lazy, str], rank: int, mesh: DeviceMesh) -> TensorFile:
    """The `sharded` tensors, given with their names, are cut along their first dimension. Others are written whole."""
    cut = Cut(mesh.size(), rank)
    shards = {tensor: _rows(tensor, cut) for tensor in sharded}
    dtensors = {tensor: _dtensor(tensor, shard, mesh) for tensor, shard in shards.items()}
    own = tree_map(lambda value: dtensors.get(value, value) if isinstance(value, Lazy) else value, state)
    return torch_file(path, own, {shards[tensor]: name for tensor, name in sharded.items()})


def _rows(tensor: Lazy, cut: Cut) -> Lazy:
    (rows,) = owned_ranges(tensor.shape[0], [cut])
    if not rows:  # an empty slice is never read, so its source would wait for it and never finish its checksums
        return InMemory(torch.empty((0, *tensor.shape[1:]), dtype=tensor.dtype))
    return narrow(tensor, 0, rows.start, len(rows))


def _dtensor(whole: Lazy, shard: Lazy, mesh: DeviceMesh) -> _Call:
    shape, strides = torch.Size(whole.shape), row_major(whole.shape)
    fields = {"_local_tensor": shard, "_spec": DTensorSpec(mesh, (Shard(0),), TensorMeta(shape, strides, whole.dtype))}
    wrapper = (DTensor, whole.dtype, whole.shape, strides, 0, torch.strided, torch.device("cpu"), False)
    rebuild = torch._utils._rebuild_wrapper_subclass
    return _Call(torch._tensor._rebuild_from_type_v2, rebuild, DTensor, wrapper, (None, fields))
