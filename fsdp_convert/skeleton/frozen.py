"""The weights beneath an adapter: those that the checkpoint holds, and the base's for the rest."""

import re

import torch

from fsdp_convert.checkpoint.checkpoint import first_elements
from fsdp_convert.skeleton.conversions import shapes_of
from fsdp_convert.skeleton.fit import Fit
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy

QUANTIZATION_STATE = re.compile(r".*\.(weight\.(absmax|quant_map|nested_\w+|quant_state\..*)|SCB|weight_format)")
_REMOTE_SAMPLE = 8


def packed_names(fit: Fit) -> set[str]:
    """QLoRA's quantised weights, which come without what is needed to unpack them."""
    expected = shapes_of(fit.model)
    return {
        name
        for name, tensor in fit.placed.tensors.items()
        if len(expected[name]) >= 2
        and name.endswith("weight")
        and (tensor.dtype not in FLOATS or (tensor.shape[1:] == (1,) and tensor.shape != expected[name]))
    }


def _agree(held: Lazy, base: Lazy) -> bool:
    """Whether the first values are equal, allowing for a base that was loaded in a narrower dtype."""
    if held.shape[1:] != base.shape[1:] or not held.numel or not base.numel:
        return held.shape == base.shape
    box = first_elements(min(held, base, key=lambda tensor: tensor.numel))
    ours, theirs = held.read(box), base.read(box)
    roundings = (theirs.dtype, torch.bfloat16, torch.float16) if theirs.is_floating_point() else (theirs.dtype,)
    return any(torch.equal(ours, theirs.to(dtype).to(ours.dtype)) for dtype in roundings)


def changed_names(fit: Fit, held: dict[str, Lazy]) -> tuple[list[str], int]:
    """Which of the held tensors differ from the base's in a sample of their values, and how many were sampled."""
    base = fit.from_base.tensors
    names = sorted(held.keys() & base.keys())
    if fit.base.hub:  # each costs a request
        kinds = ([name for name in names if name.endswith("bias") == is_bias] for is_bias in (True, False))
        names = [name for kind in kinds for name in kind[:: -(-len(kind) // _REMOTE_SAMPLE) or 1]]
    return [name for name in names if not _agree(held[name], base[name])], len(names)
