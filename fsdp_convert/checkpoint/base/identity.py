"""Whether the base is the model that a checkpoint names, under whatever name or path it now goes by."""

import re

from fsdp_convert.checkpoint.base.base import Base
from fsdp_convert.tensors.compare import sample_differs

_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/[^/]+/?")
# A QLoRA adapter is meant to be merged into the model that its base was quantised from.
_PRECISION = re.compile(r"([-_.](unsloth|bnb|gptq|awq|(int|nf|fp|bf|mxfp|nvfp)\d+|\d-?bit|w\da\d+|dynamic|hf))+$")
_SAMPLED_TENSORS = 16


def is_same_name(first: str, second: str) -> bool:
    """Whether two ids or paths end in the same model's name. Repos sometimes drop a prefix such as `Meta-`."""
    ours, theirs = f"-{_model_name(first)}", f"-{_model_name(second)}"
    return ours.endswith(theirs) or theirs.endswith(ours)


def _model_name(name: str) -> str:
    cached = _SNAPSHOT.fullmatch(name)
    last = re.split(r"/|--", cached["repo"] if cached else name.rstrip("/"))[-1]
    return re.sub(r"[_.]", "-", _PRECISION.sub("", last.lower()))


def same_weights(first: Base, second: Base) -> bool | None:
    """Compare the start of one matrix of each kind, allowing for a copy in a narrower dtype. None if there are none."""
    if first.repo.local and second.repo.local and first.repo.local.resolve() == second.repo.local.resolve():
        return True
    if first.is_quantized or second.is_quantized:
        return None
    ours, theirs = first.tensors, second.tensors
    shared = [name for name, t in ours.items() if name in theirs and len(t.shape) > 1 and t.shape == theirs[name].shape]
    kinds = {re.sub(r"\d+", "", name): name for name in shared if ours[name].numel}
    for name in list(kinds.values())[:_SAMPLED_TENSORS]:
        if sample_differs(ours[name], theirs[name]) and sample_differs(theirs[name], ours[name]):
            return False
    return True if kinds else None
