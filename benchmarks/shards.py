"""Write a DCP folder as many ranks would, from one process and at the speed of the disk."""

import io
import math
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

KeyPath = tuple[str | int, ...]
_POOL = 1 << 22
_ZIP_OVERHEAD = 1577  # about what torch.save adds to a tensor's bytes


@cache
def role(name: str) -> str:
    """A name without its layer number. All layers hold the same values, so one is serialised for all."""
    return re.sub(r"\.\d+\.", ".", name)


@cache
def _pool() -> torch.Tensor:
    return torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)) * 0.02


def noise(name: str, rank: int, shape: torch.Size) -> torch.Tensor:
    start, count = zlib.crc32(f"{role(name)} {rank}".encode()) % _POOL, shape.numel()
    values = _pool()[start : start + min(count, _POOL)].repeat(math.ceil(count / _POOL))[:count].clone()
    return (values.square() if name.endswith("exp_avg_sq") else values).reshape(shape)


def chunk_of(shape: torch.Size, rank: int, ranks: int) -> ChunkStorageMetadata | None:
    """The rows that FSDP gives to a rank, if any."""
    rows = math.ceil(shape[0] / ranks)
    if (count := min(rows, shape[0] - rank * rows)) <= 0:
        return None
    return ChunkStorageMetadata(torch.Size([rank * rows] + [0] * (len(shape) - 1)), torch.Size([count, *shape[1:]]))


def whole(name: str, shape: torch.Size, ranks: int) -> torch.Tensor:
    """The tensor that `write_shards` stores under this name."""
    chunks = ((rank, chunk_of(shape, rank, ranks)) for rank in range(ranks))
    return torch.cat([noise(name, rank, chunk.sizes) for rank, chunk in chunks if chunk])


def write_shards(folder: Path, state: dict[KeyPath, Any], ranks: int, *, sparse: bool = False) -> None:
    """Shard the meta tensors of `state`, filled with noise. Rank 0 stores the other values as they are.

    With `sparse`, only the first and last chunk of each file hold data, and the rest is a hole.
    """
    folder.mkdir(parents=True)
    paths = {".".join(map(str, path)): path for path in state}
    values = dict(zip(paths, state.values()))
    entries = {
        name: TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [])
        if torch.is_tensor(value)
        else BytesStorageMetadata()
        for name, value in values.items()
    }
    places = {}
    for rank in range(ranks):
        file_name, blobs, items = f"__{rank}_0.distcp", {}, list(_items(values, rank, ranks))
        with (folder / file_name).open("wb") as file:
            for number, (name, chunk) in enumerate(items):
                start = file.tell()
                if not _is_sharded(values[name]):
                    file.write(_serialised(values[name]))
                elif sparse and 0 < number < len(items) - 1:
                    file.seek(4 * chunk.sizes.numel() + _ZIP_OVERHEAD, os.SEEK_CUR)
                else:
                    if role(name) not in blobs:
                        blobs[role(name)] = _serialised(noise(name, rank, chunk.sizes))
                    file.write(blobs[role(name)])
                index = MetadataIndex(name)
                if chunk:
                    index = MetadataIndex(name, chunk.offsets, len(entries[name].chunks))
                    entries[name].chunks.append(chunk)
                places[index] = _StorageInfo(file_name, start, file.tell() - start)
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(Metadata(entries, planner_data=paths, storage_data=places, version="1.0.0"), file)


def _is_sharded(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_meta


def _items(values: dict[str, Any], rank: int, ranks: int) -> Iterator[tuple[str, ChunkStorageMetadata | None]]:
    for name, value in values.items():
        if _is_sharded(value):
            if chunk := chunk_of(value.shape, rank, ranks):
                yield name, chunk
        elif rank == 0:
            is_tensor = torch.is_tensor(value)
            yield name, ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape) if is_tensor else None


def _serialised(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
