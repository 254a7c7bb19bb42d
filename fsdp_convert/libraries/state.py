"""State dicts: their shapes, their tied names, and how stored tensors match one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fsdp_convert.messages import some
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy

Ties = list[list[str]]  # each group shares one tensor, and its first name is the one that is saved


@dataclass
class LoadResult:
    """Stored tensors as a model would load them."""

    tensors: dict[str, Lazy] = field(default_factory=dict)  # by name in memory
    renamed_from: dict[str, str] = field(default_factory=dict)  # the stored name of each whose values are unchanged
    converted_from: dict[str, list[str]] = field(default_factory=dict)  # the stored names behind each of the others
    unmatched: dict[str, Lazy] = field(default_factory=dict)
    transforms: list[Any] = field(default_factory=list)  # the library's conversions that were needed
    stored_shapes: dict[str, Shape] = field(default_factory=dict)  # by stored name
    failures: list[str] = field(default_factory=list)  # why a conversion of the library's left its tensors unmatched

    @property
    def is_direct(self) -> bool:
        """Whether the tensors were stored under the model's own names in memory."""
        return not self.converted_from and all(name == key for name, key in self.renamed_from.items())

    def count_fitting(self, shapes: Mapping[str, Shape]) -> int:
        return sum(tensor.shape == shapes.get(name) for name, tensor in self.tensors.items())


@dataclass(frozen=True)
class KeyMatch:
    """Tensors held against a state dict's names and shapes, with the outcomes that `load_state_dict` reports."""

    tensors: dict[str, Lazy]
    shapes: Mapping[str, Shape]
    optional: Collection[str] = ()  # names that may be missing
    ignored: Collection[str] = ()  # keys that may be unexpected

    @property
    def missing(self) -> list[str]:
        return [name for name in self.shapes if name not in self.tensors and name not in self.optional]

    @property
    def unexpected(self) -> list[str]:
        return [name for name in self.tensors if name not in self.shapes and name not in self.ignored]

    @property
    def wrong_shape(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.shape != self.shapes.get(name, tensor.shape)]

    def faults(self) -> list[str]:
        shapes = [f"{key} is {list(self.tensors[key].shape)}, not {list(self.shapes[key])}" for key in self.wrong_shape]
        kinds = {"missing keys": self.missing, "unexpected keys": self.unexpected, "wrong shapes": shapes}
        return [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]


def match_by_name(tensors: dict[str, Lazy], names: Collection[str]) -> LoadResult:
    return LoadResult(
        {name: tensor for name, tensor in tensors.items() if name in names},
        {name: name for name in tensors if name in names},
        unmatched={name: tensor for name, tensor in tensors.items() if name not in names},
    )


def shapes_of(model: torch.nn.Module) -> dict[str, Shape]:
    state = model.state_dict(keep_vars=True)
    return {name: tuple(value.shape) for name, value in state.items() if torch.is_tensor(value)}


def alias_groups(model: torch.nn.Module, tied: Mapping[str, str] | None = None) -> Ties:
    """The names that share a tensor. `tied` adds ties that are not yet made, from each alias to its owner."""
    state, tied = model.state_dict(keep_vars=True), tied or {}
    owners: dict[int, str] = {}
    groups = {name: [name] for name in state}
    links = [*tied.items(), *((name, owners.setdefault(id(value), name)) for name, value in state.items())]
    for alias, owner in links:
        if alias in groups and owner in groups and groups[alias] is not groups[owner]:
            joined = groups[owner] + groups[alias]
            groups.update(dict.fromkeys(joined, joined))
    distinct = {id(group): group for group in groups.values()}
    return [sorted(group, key=lambda name: name in tied) for group in distinct.values() if len(group) > 1]


def with_aliases(tensors: dict[str, Lazy], ties: Ties) -> dict[str, Lazy]:
    """Give each absent name of a group the tensor of a present one."""
    result = dict(tensors)
    for group in ties:
        if present := [name for name in group if name in tensors]:
            result |= {name: tensors[present[0]] for name in group if name not in tensors}
    return result


def install(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Put a tensor in the place of a parameter or buffer, without copying or converting it."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    slots: dict[str, Any] = module._parameters if leaf in module._parameters else module._buffers
    slots[leaf] = tensor
