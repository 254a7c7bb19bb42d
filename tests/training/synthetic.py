"""Write any state dict as a many-rank DCP checkpoint from one process, with torch's own writer, in milliseconds."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

Chunk = tuple[int, Sequence[int], Sequence[int]]  # The rank that holds it, its offsets and its sizes.
Cut = Callable[[str, torch.Size, int], Sequence[Chunk]]


def by_rows(_key: str, shape: torch.Size, world_size: int) -> list[Chunk]:
    """FSDP2's cut: equal blocks of rows, so that the last ranks get fewer or none."""
    if not shape:
        return [(0, (), ())]
    block = -(-shape[0] // world_size)
    edges = [min(rank * block, shape[0]) for rank in range(world_size + 1)]
    others = [0] * (len(shape) - 1)
    return [(rank, [edges[rank], *others], [edges[rank + 1] - edges[rank], *shape[1:]]) for rank in range(world_size)]


def write_dcp(
    state: Mapping[str, Any], folder: Path, world_size: int = 3, *, cut: Cut = by_rows, **writer_options
) -> Path:
    """Save `state`, which may be nested and hold other objects than tensors, as `dcp.save` would on many ranks.

    `cut(key, shape, world_size)` gives each tensor's chunks. They are not checked, so that a test can leave a gap or
    an overlap. `writer_options` go to `FileSystemWriter`.
    """
    planner = _SlicingPlanner()
    planner.set_up_planner(dict(state), is_coordinator=True)
    items: list[list[WriteItem]] = [[] for _ in range(world_size)]
    for key, value in planner.state_dict.items():
        if not isinstance(value, torch.Tensor):
            items[0].append(WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO))
            continue
        for rank, offsets, sizes in cut(key, value.shape, world_size):
            chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            data = TensorWriteData(chunk, TensorProperties(dtype=value.dtype), value.shape)
            items[rank].append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
    plans, metadata = create_default_global_save_plan([SavePlan(of_rank) for of_rank in items])

    writer = FileSystemWriter(folder, **{"sync_files": False} | writer_options)
    writer.set_up_storage_writer(True)
    writer.prepare_local_plan(SavePlan([]))
    results = [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)]
    writer.finish(dataclasses.replace(metadata, planner_data=planner.mappings), results)
    return folder


def write_trainer_checkpoint(weights: Mapping[str, torch.Tensor], folder: Path, world_size: int = 3, **options) -> Path:
    """Write `folder/pytorch_model_fsdp_0` as Trainer does, and return `folder`."""
    write_dcp({"model": dict(weights)}, folder / "pytorch_model_fsdp_0", world_size, **options)
    return folder


class _SlicingPlanner(DefaultSavePlanner):
    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn]

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        if write_item.tensor_data is None:
            return super().transform_object(write_item, object)
        chunk = write_item.tensor_data.chunk
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes))
        return object.detach()[box].clone(memory_format=torch.contiguous_format)
