"""Weights that were not saved as a state dict: FSDP's flat parameters, and moving averages' lists and slots."""

import re
from collections.abc import Collection, Iterable, Iterator
from math import prod

from fsdp_convert.checkpoint.training_state import AVERAGE_SLOT, ROUTING_BIAS
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.skeleton.key_mappings.patterns import prefixes_of
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.views import narrow, reshape

_FLAT = re.compile(r"(.*?)_?flat_param")
_SHADOW = re.compile(r"(.*?)shadow_params\.(\d+)")  # as diffusers' `EMAModel` saves them


def has_flat_parameters(tensors: dict[str, Lazy]) -> bool:
    return any(_FLAT.fullmatch(key) for key in tensors)


def unflatten(tensors: dict[str, Lazy], architecture: Architecture, world_size: int) -> dict[str, Lazy]:
    flats = {match[1]: tensor for key, tensor in tensors.items() if (match := _FLAT.fullmatch(key))}
    root = _root(flats, architecture)
    parameters = {root + name for name in architecture.parameters}
    result = {key: tensor for key, tensor in tensors.items() if key not in parameters and not _FLAT.fullmatch(key)}
    for unit, shapes in _units(flats, root, architecture).items():
        # With use_orig_params, each rank's named pieces lie beside the flat parameter, in which they are aligned.
        is_aligned = bool(shapes.keys() & tensors.keys())
        for name, shape in shapes.items():
            if len(shape) == 3 and ".experts." in name and name not in tensors:
                raise ModelError(
                    f"LOCAL_STATE_DICT stores no names, and transformers 4 and 5 order the experts of {name} "
                    "differently, so they cannot be told apart. Resume the run, and save with SHARDED_STATE_DICT."
                )
        sizes = [prod(shape) for shape in shapes.values()]
        if (offsets := _fitting_offsets(flats[unit], sizes, is_aligned, world_size)) is None:
            raise ModelError(
                f"The flat parameter {unit}_flat_param has {flats[unit].numel:,} elements, and that unit of "
                f"{architecture.class_name} has {sum(sizes):,}. LOCAL_STATE_DICT stores no names or shapes, so --base "
                "must be exactly the model that was trained, with any added tokens in its vocab_size and no adapter."
            )
        for (name, shape), start, size in zip(shapes.items(), offsets, sizes):
            result[name] = reshape(narrow(flats[unit], 0, start, size), shape)
    return result


def _root(units: Collection[str], architecture: Architecture) -> str:
    """The prefix under which every unit is one of the model's modules. The model itself need not be a unit."""
    modules = {f"{name}." if name else "" for name in architecture.modules}
    shortest = min(units, key=len)
    fitting = (
        prefix
        for prefix in prefixes_of(shortest)
        if all(unit.startswith(prefix) and unit[len(prefix) :] in modules for unit in units)
    )
    # The outermost unit is the root wherever that fits, as it does when the whole model is one unit.
    return max(fitting, key=len, default=shortest)


def _units(units: Collection[str], root: str, architecture: Architecture) -> dict[str, dict[str, Shape]]:
    """Each unit's parameters, in order: less those of units within it, and a tied tensor once."""
    tied = {name: group[0] for group in architecture.declared_ties for name in group}
    members: dict[str, dict[str, Shape]] = {unit: {} for unit in units}
    seen = set()
    for name, parameter in architecture.module.named_parameters():
        owners = [unit for unit in units if (root + name).startswith(unit)]
        if owners and tied.get(name, name) not in seen:
            seen.add(tied.get(name, name))
            members[max(owners, key=len)][root + name] = tuple(parameter.shape)
    return members


def _fitting_offsets(flat: Lazy, sizes: list[int], is_aligned: bool, world_size: int) -> tuple[int, ...] | None:
    """Where the tensors start, if just one arrangement gives the flat parameter's length."""
    # Alignment is to 16 bytes of the dtype that the unit computes in, which may be narrower than the stored one.
    alignments = {16 // flat.dtype.itemsize, 8} if is_aligned else {1}
    # Hybrid sharding pads to the size of its shard group, which divides the world size.
    groups = [size for size in range(1, world_size + 1) if world_size % size == 0]
    fitting = set()
    for *starts, end in (_offsets(sizes, alignment) for alignment in alignments):
        if flat.shape in {(end + -end % size,) for size in groups}:
            fitting.add(tuple(starts))
    return fitting.pop() if len(fitting) == 1 else None


def _offsets(sizes: list[int], alignment: int) -> Iterator[int]:
    """Where each tensor starts, and then where the last one ends."""
    at = 0
    for size in sizes:
        at += -at % alignment
        yield at
        at += size
    yield at


def name_average_slots(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """Make each decay's averages a model of its own. One that does not average the routing biases has the live ones."""
    slots = {key: match for key in tensors if (match := AVERAGE_SLOT.fullmatch(key))}
    named = {key: tensor for key, tensor in tensors.items() if key not in slots}
    biases = {key: tensor for key, tensor in named.items() if ROUTING_BIAS.fullmatch(key)}
    for prefix in dict.fromkeys(f"{match['root']}{match['decay']}." for match in slots.values()):
        named |= {prefix + key: tensor for key, tensor in biases.items()}
    return named | {f"{match['root']}{match['decay']}.{match['name']}": tensors[key] for key, match in slots.items()}


def is_shadow_list(keys: Iterable[str], prefix: str) -> bool:
    """Whether the model under this prefix was saved as a list of moving averages, which never holds buffers."""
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
