"""The dtype in which each tensor is written."""

import torch

from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import FLOATS, HALVES, named_float
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype


def output_dtype(stored: torch.dtype, choice: str, base: torch.dtype | None) -> torch.dtype:
    """`auto` only narrows master weights: it never widens, and never swaps one 16-bit type for the other."""
    if stored not in FLOATS or choice == "keep":
        return stored
    if choice == "auto":
        return base if base is not None and base in HALVES and stored not in HALVES else stored
    return named_float(choice) or stored


def _named_dtype(config: Json) -> torch.dtype | None:
    levels = [config, config.get("text_config") or {}]
    found = (named_float(level.get(key)) for level in levels for key in ("dtype", "torch_dtype"))
    return next(filter(None, found), None)


def cast_weights(skeleton: Skeleton, choice: str) -> dict[str, Lazy]:
    """The model's tensors in their output dtypes. Tied names still share one object."""
    architecture = skeleton.architecture
    base = with_aliases(skeleton.from_base.tensors, architecture.declared_ties)
    usual = main_dtype(base.values()) or main_dtype(skeleton.base.weights.unquantised.values())
    if usual is None and not skeleton.base.is_own_config:
        usual = _named_dtype(architecture.as_base(skeleton.base.config).config)
    results: dict[Lazy, Lazy] = {}
    for name, tensor in skeleton.weights.items():
        like = base[name].dtype if name in base else usual if name in architecture.parameters else None
        dtype = output_dtype(tensor.dtype, choice, like)
        if (choice != "auto" or name not in base) and architecture.stays_float32(name, dtype):
            dtype = tensor.dtype
        results.setdefault(tensor, cast(tensor, dtype))
    return {name: results[tensor] for name, tensor in skeleton.weights.items()}


def cast_all(tensors: dict[str, Lazy], choice: str) -> dict[str, Lazy]:
    """For tensors that have no counterpart in a base."""
    return {name: cast(tensor, output_dtype(tensor.dtype, choice, None)) for name, tensor in tensors.items()}
