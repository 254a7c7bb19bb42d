"""Laying tensors out in safetensors files, with their shards' names and index."""

import json
from collections.abc import Collection, Mapping
from itertools import groupby

from fsdp_convert.errors import CheckpointError
from fsdp_convert.plan.copying import json_bytes
from fsdp_convert.plan.plan import Entry, TensorFile
from fsdp_convert.tensors.lazy import Lazy


def safetensors_file(
    path: str,
    tensors: dict[str, Lazy],
    parameters: Collection[Lazy] = (),
    metadata: dict[str, str] | None = None,
    *,
    keeps_order: bool = False,
) -> TensorFile:
    def alignment(name: str) -> int:
        """The widest come first, so that every tensor is aligned for readers that map the file.

        With `keeps_order`, narrow tensors that leave their successor aligned are not moved behind the float32 ones.
        """
        tensor = tensors[name]
        return max(tensor.dtype.itemsize, 4 if keeps_order and tensor.nbytes % 4 == 0 else 1)

    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    places, end = [], 0
    for name in sorted(tensors, key=alignment, reverse=True):
        tensor = tensors[name]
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
    tensors: dict[str, Lazy], stem: str, limit: int, parameters: Collection[Lazy], codes_of: Mapping[str, str]
) -> tuple[list[TensorFile], dict[str, bytes]]:
    """The files of a model, and their index if there are several.

    Scales stay right behind their codes, which `codes_of` names, so that one reading of a weight gives both.
    """
    shards: list[dict[str, Lazy]] = [{}]
    size = 0
    for _, names in groupby(tensors, lambda name: codes_of.get(name, name)):
        together = {name: tensors[name] for name in names}
        nbytes = sum(tensor.nbytes for tensor in together.values())
        if shards[-1] and size + nbytes > limit:
            shards.append({})
            size = 0
        shards[-1] |= together
        size += nbytes
    path = f"{stem}-{{:05}}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
    files = [
        safetensors_file(path.format(number), shard, parameters, keeps_order=bool(codes_of))
        for number, shard in enumerate(shards, 1)
    ]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict(sorted((entry.name, file.path) for file in files for entry in file.entries)),
    }
    return files, {f"{stem}.safetensors.index.json": json_bytes(index)} if len(files) > 1 else {}
