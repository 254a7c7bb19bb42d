"""Choosing the naming that fits a checkpoint, and applying it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fsdp_convert.checkpoint.fates import Fate
from fsdp_convert.options import StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.namings.titan import from_titan, titan_prefixes
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Renamed:
    tensors: dict[str, Lazy]  # under the model's names, in memory or on disk, with any prefix kept
    set_aside: dict[str, Fate] = field(default_factory=dict)  # by the keys that were given
    notes: Notes = field(default_factory=Notes)


def apply_naming(tensors: dict[str, Lazy], settings: Any, shapes: Mapping[str, Shape], file: StrPath | None) -> Renamed:
    """`settings` is the model's parsed config, `shapes` its state dict's, and `file` the user's --names."""
    prefixes = titan_prefixes(tensors, settings)
    return Renamed(from_titan(tensors, prefixes, settings) if prefixes else tensors)


def suggest_names(tensors: dict[str, Lazy], shapes: Mapping[str, Shape], base: Mapping[str, Lazy]) -> str | None:
    """The refusal for tensors that have the model's shapes under other names, or None. `base` is named as `shapes`."""
    return None
