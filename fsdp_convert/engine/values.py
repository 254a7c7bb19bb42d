"""The check, made on every band as it passes, that its values are finite."""

import math

import torch

from fsdp_convert.errors import VerificationError
from fsdp_convert.plan.plan import Entry
from fsdp_convert.tensors.computed import LowRank
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name
from fsdp_convert.tensors.lazy import Cast, Lazy


def _overflowing(rounded: Lazy) -> float:
    """The largest finite value that a tensor's own dtype makes infinite, or zero."""
    source = rounded.sources[0] if isinstance(rounded, Cast) else rounded
    largest = 0.0
    for box in source.bands():
        exact = source.read(box, torch.float64)
        largest = max(
            largest, float((exact.abs() * (exact.isfinite() & exact.to(rounded.dtype).isinf())).nan_to_num().max())
        )
    return largest


def check_values(entry: Entry, band: torch.Tensor) -> None:
    if band.dtype not in FLOATS or all(math.isfinite(end) for end in torch.aminmax(band)):
        return
    entry.tensor.release_all()  # a failed checksum is the better explanation
    casts = [node for node in entry.tensor.nodes() if isinstance(node, Cast | LowRank)]
    if not band.isnan().any() and (largest := max(map(_overflowing, casts), default=0.0)):
        raise VerificationError(
            f"{entry.name} holds values up to {largest:.3g}, which overflow {dtype_name(band.dtype)}. "
            f"Use --dtype {'bfloat16 or --dtype float32' if band.dtype == torch.float16 else 'keep'}."
        )
    if entry.is_parameter or band.isnan().any():
        raise VerificationError(
            f"{entry.name} holds {'NaN' if band.isnan().any() else 'infinite values'} in the checkpoint itself: "
            "training had diverged before it was saved. Convert an earlier step."
        )
