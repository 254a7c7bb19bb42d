"""The dtype in which each tensor is written."""

import torch

from fsdp_convert.tensors.dtypes import FLOATS, HALVES, named_float
from fsdp_convert.tensors.lazy import Lazy, cast


def output_dtype(stored: torch.dtype, choice: str, base: torch.dtype | None) -> torch.dtype:
    """`auto` only narrows master weights: it never widens, and never swaps one 16-bit type for the other."""
    if stored not in FLOATS or choice == "keep":
        return stored
    if choice == "auto":
        return base if base is not None and base in HALVES and stored not in HALVES else stored
    return named_float(choice) or stored


def cast_all(tensors: dict[str, Lazy], choice: str) -> dict[str, Lazy]:
    """For tensors that have no counterpart in a base."""
    return {name: cast(tensor, output_dtype(tensor.dtype, choice, None)) for name, tensor in tensors.items()}
