"""The `full` level's second reading of the checkpoint, by the format's own library."""

from collections.abc import Iterable
from functools import partial

import torch

from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import counted
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored, leaves
from fsdp_convert.verification.running import attempt
from fsdp_convert.verification.streaming import require_memory


def _read_again(leaf: Stored) -> torch.Tensor | None:
    require_memory(2 * leaf.nbytes, leaf.name)
    return leaf.chunks.second_reading(leaf)


def check_second_reading(tensors: Iterable[Lazy], group: Group) -> Check:
    """Our reader against one that shares none of its code. Each rank takes some of the tensors."""
    stored = [leaf for leaf in leaves(tensors) if leaf.numel]
    reasons = group.scatter(_read_twice, [stored[rank :: group.size] for rank in range(group.size)])
    if reason := next(filter(None, reasons), None):
        return Check("second reading", "not run", reason)
    return Check("second reading", "passed", f"torch's own reader agrees on {counted(len(stored), 'tensor')}")


def _read_twice(group: Group, stored: list[Stored]) -> str | None:
    """The reason why a tensor cannot be read again, if there is one."""
    for leaf in stored:
        group.check()
        if not isinstance(other := attempt(partial(_read_again, leaf)), torch.Tensor):
            return other or "torch has no reader that takes this layout safely and correctly"
        for box in leaf.bands():
            if raw_bytes(leaf.read(box)).tobytes() != raw_bytes(other[box.slices].contiguous()).tobytes():
                raise VerificationError(
                    f"torch's own reader gives other values for {leaf.name} than fsdp-convert does. "
                    "Keep the checkpoint, and report this as a bug."
                )
        leaf.release()
    return None
