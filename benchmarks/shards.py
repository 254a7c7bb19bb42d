"""Write a DCP folder as many ranks would, from one process and at the speed of the disk."""

import io
import math
import os
import pickle
import re
import uuid
import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

KeyPath = tuple[str | int, ...]
_POOL = 4_194_301  # a prime, so that no two ranks' chunks begin at the same place in the repeating values
_ZIP_OVERHEAD = 1577  # about what torch.save adds to a tensor's bytes
_END_BYTES = 2048


@cache
def role(name: str) -> str:
    """A name without layer and expert numbers. Tensors of one role are equal, so one is serialised for all."""
    return re.sub(r"\.\d+\.", ".", name)


@cache
def _pool(step: int) -> torch.Tensor:
    """Step 0 is the base. Each later step moves it by a twentieth of its spread, as fine-tuning might."""
    noise = torch.randn(_POOL, generator=torch.Generator().manual_seed(step))
    return _pool(0) + 0.001 * noise if step else 0.02 * noise


def values_of(name: str, shape: torch.Size, step: int, first_row: int = 0) -> torch.Tensor:
    """Rows of a tensor at a training step. They do not depend on how the tensor is sharded."""
    start, count = (zlib.crc32(role(name).encode()) + first_row * shape[1:].numel()) % _POOL, shape.numel()
    pool = _pool(step)
    repeats, rest = divmod(max(0, start + count - _POOL), _POOL)
    values = torch.cat([pool[start : start + count], *[pool] * repeats, pool[:rest]])
    return (values.square() if name.endswith("exp_avg_sq") else values).reshape(shape)


def chunk_of(shape: torch.Size, rank: int, ranks: int) -> ChunkStorageMetadata | None:
    """The rows that FSDP gives to a rank, if any."""
    rows = math.ceil(shape[0] / ranks)
    if (count := min(rows, shape[0] - rank * rows)) <= 0:
        return None
    return ChunkStorageMetadata(torch.Size([rank * rows] + [0] * (len(shape) - 1)), torch.Size([count, *shape[1:]]))


def write_shards(folder: Path, state: dict[KeyPath, Any], ranks: int, *, sparse: bool = False) -> Metadata:
    """Shard the meta tensors of `state`, filled with step 1's values. Rank 0 stores the others as they are.

    With `sparse`, the files are holes but for what `inspect` reads: the framing of each file's first and last chunk,
    and that of the embeddings and the head, whose checksums show whether they are tied.
    """
    folder.mkdir(parents=True)
    values = _flattened(state)
    entries = {
        name: TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [])
        if torch.is_tensor(value)
        else BytesStorageMetadata()
        for name, value in values.items()
    }
    places = {}
    for rank in range(ranks):
        for name, chunk, place in _write_rank(folder, values, rank, ranks, step=1, sparse=sparse):
            index = MetadataIndex(name)
            if chunk:
                index = MetadataIndex(name, chunk.offsets, len(entries[name].chunks))
                entries[name].chunks.append(chunk)
            places[index] = place
    metadata = Metadata(entries, planner_data=dict(zip(values, state)), storage_data=places, version="1.0.0")
    write_index(folder, metadata)
    return metadata


def write_index(folder: Path, metadata: Metadata) -> None:
    """As in a real save, the index ends with its folder's path and a new id."""
    metadata.storage_meta = StorageMeta(checkpoint_id=folder, save_id=str(uuid.uuid4()))
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(metadata, file)


def move_first_rank(folder: Path, state: dict[KeyPath, Any], ranks: int, step: int) -> None:
    """Replace rank 0's file with that of another step. Its layout is the same, so `.metadata` stays valid."""
    path = folder / "__0_0.distcp"
    old = path.stat()
    path.unlink()  # it may be a hard link
    _write_rank(folder, _flattened(state), 0, ranks, step=step)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))  # a shard newer than its index looks like a mixed save


def _write_rank(
    folder: Path, values: dict[str, Any], rank: int, ranks: int, *, step: int, sparse: bool = False
) -> list[tuple[str, ChunkStorageMetadata | None, _StorageInfo]]:
    file_name, blobs, items, written = f"__{rank}_0.distcp", {}, list(_items(values, rank, ranks)), []
    with (folder / file_name).open("wb") as file:
        write = partial(_write_ends, file) if sparse else file.write
        for number, (name, chunk) in enumerate(items):
            start = file.tell()
            if not _is_sharded(values[name]):
                file.write(_serialised(values[name]))
            elif sparse and 0 < number < len(items) - 1 and role(name) != name:
                file.seek(4 * chunk.sizes.numel() + _ZIP_OVERHEAD, os.SEEK_CUR)
            else:
                if role(name) not in blobs:
                    blobs[role(name)] = _serialised(values_of(name, chunk.sizes, step, chunk.offsets[0]))
                write(blobs[role(name)])
            written.append((name, chunk, _StorageInfo(file_name, start, file.tell() - start)))
    return written


def _write_ends(file: BinaryIO, blob: bytes) -> None:
    """Keep a chunk's zip framing, which holds its checksum, and leave a hole for most of its values."""
    file.write(blob[:_END_BYTES])
    file.seek(max(0, len(blob) - 2 * _END_BYTES), os.SEEK_CUR)
    file.write(blob[max(_END_BYTES, len(blob) - _END_BYTES) :])


def _flattened(state: dict[KeyPath, Any]) -> dict[str, Any]:
    return {".".join(map(str, path)): value for path, value in state.items()}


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
