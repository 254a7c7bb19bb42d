"""Laying a nested state dict out as a DCP folder, which `dcp.load` reads on any number of ranks."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from fsdp_convert.formats.contents import KeyPath
from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.plan.torch_layout import TorchFile, joined, torch_file
from fsdp_convert.tensors.boxes import Box, blocks
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.views import narrow

_CHUNK_BYTES = 16 << 20  # a rank reads the whole of each chunk that it needs any part of
_FILE_BYTES = 1 << 30  # each file has one writer, so the ranks of a torchrun job need several to share


def dcp_files(folder: str, state: dict[str, Any], names: dict[Lazy, str]) -> tuple[list[TensorFile], dict[str, bytes]]:
    """The shard files and their `.metadata`. The arguments are those of `torch_file`."""
    index = metadata.Metadata({}, planner_data={}, storage_data={})
    blobs: dict[metadata.MetadataIndex, TorchFile] = {}
    for path, value in _flattened(state, ()):
        key = ".".join(map(str, path))
        index.planner_data[key] = path
        if not isinstance(value, Lazy):
            index.state_dict_metadata[key] = metadata.BytesStorageMetadata()
            blobs[metadata.MetadataIndex(key)] = torch_file("", value, {})
            continue
        boxes = list(blocks(value.shape, _CHUNK_BYTES // value.dtype.itemsize))
        chunks = [metadata.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        properties = metadata.TensorProperties(value.dtype)
        index.state_dict_metadata[key] = metadata.TensorStorageMetadata(properties, torch.Size(value.shape), chunks)
        for number, box in enumerate(boxes):
            chunk = _cut(value, box)
            name = {chunk: names[value]} if value in names else {}
            blobs[metadata.MetadataIndex(key, box.starts, number)] = torch_file("", chunk, name)

    shards: dict[str, list[TorchFile]] = {}
    offset = 0
    for place, blob in blobs.items():
        if not shards or offset + blob.size > _FILE_BYTES:
            file_name, offset = f"__0_{len(shards)}.distcp", 0
        shards.setdefault(file_name, []).append(blob)
        index.storage_data[place] = _StorageInfo(file_name, offset, blob.size)
        offset += blob.size
    files: list[TensorFile] = [joined(f"{folder}/{name}", shard) for name, shard in shards.items()]
    return files, {f"{folder}/.metadata": pickle.dumps(index, protocol=4)}


def _flattened(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The loader asks by torch's own keys, for which a list is one value unless it holds tensors or dicts."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    elif isinstance(value, list) and any(isinstance(item, dict | Lazy | torch.Tensor) for item in value):
        for position, item in enumerate(value):
            yield from _flattened(item, (*path, position))
    else:
        yield path, InMemory(value) if isinstance(value, torch.Tensor) else value


def _cut(tensor: Lazy, box: Box) -> Lazy:
    for dim, (start, size) in enumerate(zip(box.starts, box.sizes)):
        tensor = narrow(tensor, dim, start, size)
    return tensor
