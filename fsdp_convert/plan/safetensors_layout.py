"""Laying tensors out in safetensors files, with their shards' names and index."""

import json
from collections.abc import Collection

from fsdp_convert.errors import CheckpointError
from fsdp_convert.plan.plan import Entry, TensorFile
from fsdp_convert.tensors.lazy import Lazy


def safetensors_file(
    path: str, tensors: dict[str, Lazy], parameters: Collection[Lazy] = (), metadata: dict[str, str] | None = None
) -> TensorFile:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    places, end = [], 0
    # The widest dtypes come first, so that every tensor is aligned for readers that map the file.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if not (dtype := tensor.element.safetensors_name):
            raise CheckpointError(
                f"safetensors has no type for {name} ({tensor.element.name}). Save it in another dtype."
            )
        offsets = [end, end + tensor.nbytes]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        places.append((name, tensor, end))
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    entries = tuple(Entry(name, tensor, start + at, tensor in parameters) for name, tensor, at in places)
    return TensorFile(path, start + end, entries, len(text).to_bytes(8, "little") + text)


def extra_files(files: dict[str, dict[str, Lazy]]) -> list[TensorFile]:
    return [safetensors_file(path, tensors) for path, tensors in files.items()]


def sharded_files(
    tensors: dict[str, Lazy], stem: str, limit: int, parameters: Collection[Lazy] = ()
) -> tuple[list[TensorFile], dict[str, bytes]]:
    """The files of a model, and their index if there are several."""
    shards: list[dict[str, Lazy]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return [safetensors_file(f"{stem}.safetensors", tensors, parameters)], {}
    named = {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict(sorted((name, path) for path, shard in named.items() for name in shard)),
    }
    tensor_files = [safetensors_file(path, shard, parameters) for path, shard in named.items()]
    return tensor_files, {f"{stem}.safetensors.index.json": (json.dumps(index, indent=2) + "\n").encode()}
