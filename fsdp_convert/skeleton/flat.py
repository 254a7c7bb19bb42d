"""LOCAL_STATE_DICT's flat parameters, cut back into the tensors of each FSDP unit."""

import re
from collections.abc import Iterator
from math import prod

from fsdp_convert.errors import ModelError
from fsdp_convert.skeleton.blueprint import Model
from fsdp_convert.skeleton.ties import alias_groups
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.views import narrow, reshape

_FLAT = re.compile(r"(.*?)_?flat_param")


def has_flat_parameters(tensors: dict[str, Lazy]) -> bool:
    return any(_FLAT.fullmatch(key) for key in tensors)


def unflatten(tensors: dict[str, Lazy], model: Model, world_size: int) -> dict[str, Lazy]:
    flats = {match[1]: tensor for key, tensor in tensors.items() if (match := _FLAT.fullmatch(key))}
    root = min(flats, key=len)
    tied = {name: group[0] for group in alias_groups(model) for name in group}
    units: dict[str, dict[str, tuple[int, ...]]] = {unit: {} for unit in flats}
    seen = set()
    for name, parameter in model.named_parameters():
        if tied.get(name, name) not in seen:
            seen.add(tied.get(name, name))
            unit = max((unit for unit in flats if (root + name).startswith(unit)), key=len)
            units[unit][root + name] = tuple(parameter.shape)
    parameters = {root + name for name, _ in model.named_parameters(remove_duplicate=False)}
    # With use_orig_params, each rank's named pieces lie beside the flat parameter, in which they are aligned.
    is_aligned = bool(parameters & tensors.keys())
    result = {key: tensor for key, tensor in tensors.items() if key not in parameters and not _FLAT.fullmatch(key)}
    for unit, shapes in units.items():
        flat, sizes = flats[unit], [prod(shape) for shape in shapes.values()]
        alignments = {16 // flat.dtype.itemsize, 8} if is_aligned else {1}
        layouts = {tuple(_offsets(sizes, alignment)) for alignment in alignments}
        fitting = [
            offsets for offsets in layouts if flat.numel in (offsets[-1], -(-offsets[-1] // world_size) * world_size)
        ]
        if len(flat.shape) != 1 or len({offsets[:-1] for offsets in fitting}) != 1:
            raise ModelError(
                f"The flat parameter {unit}_flat_param has {flat.numel:,} elements, and that unit of "
                f"{type(model).__name__} has {sum(sizes):,}. LOCAL_STATE_DICT stores no names or shapes, so --base "
                "must be exactly the model that was trained, with any added tokens in its vocab_size and no adapter."
            )
        for (name, shape), start, size in zip(shapes.items(), fitting[0], sizes):
            result[name] = reshape(narrow(flat, 0, start, size), shape)
    return result


def _offsets(sizes: list[int], alignment: int) -> Iterator[int]:
    """Where each tensor starts, and then where the last one ends."""
    at = 0
    for size in sizes:
        at += -at % alignment
        yield at
        at += size
    yield at
