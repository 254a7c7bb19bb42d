"""Moving averages that are saved as a list in the order of the model's parameters, as diffusers' `EMAModel` is."""

import re
from collections.abc import Iterable

from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.tensors.lazy import Lazy

_SHADOW = re.compile(r"(.*?)shadow_params\.(\d+)")


def is_shadow_list(keys: Iterable[str], prefix: str) -> bool:
    """Whether the model under this prefix was saved as such a list, which never holds buffers."""
    return any(match[1] == prefix for match in filter(None, map(_SHADOW.fullmatch, keys)))


def name_shadow_parameters(tensors: dict[str, Lazy], architecture: Architecture) -> dict[str, Lazy]:
    """Give each list the parameters' names, if its length and every shape are theirs."""
    lists: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_SHADOW.fullmatch, tensors)):
        lists.setdefault(match[1], {})[int(match[2])] = match[0]
    if not lists:
        return tensors
    aliases = {alias for group in architecture.declared_ties for alias in group[1:]}
    names = [name for name in architecture.parameters if name not in aliases]
    renamed: dict[str, str] = {}
    for prefix, positions in lists.items():
        keys = [positions[position] for position in sorted(positions)]
        if [tensors[key].shape for key in keys] == [architecture.shapes.get(name) for name in names]:
            renamed |= {key: prefix + name for key, name in zip(keys, names)}
    return {renamed.get(key, key): tensor for key, tensor in tensors.items()}
