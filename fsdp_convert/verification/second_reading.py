"""The `full` level's second reading of the checkpoint, by the format's own library."""

from collections.abc import Iterable
from functools import partial

import torch

from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import counted
from fsdp_convert.reports import Check
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored
from fsdp_convert.verification.forward import attempt
from fsdp_convert.verification.streaming import require_memory


def _read_again(leaf: Stored) -> torch.Tensor | None:
    require_memory(2 * leaf.nbytes, leaf.name)
    return leaf.chunks.second_reading(leaf)


def check_second_reading(tensors: Iterable[Lazy]) -> Check:
    """Our reader against one that shares none of its code."""
    nodes = dict.fromkeys(node for tensor in tensors for node in tensor.nodes())
    leaves = [node for node in nodes if isinstance(node, Stored) and node.numel]
    for leaf in leaves:
        if not isinstance(other := attempt(partial(_read_again, leaf)), torch.Tensor):
            return Check(
                "second reading", "not run", other or "torch has no reader that takes this layout safely and correctly"
            )
        for box in leaf.bands():
            if raw_bytes(leaf.read(box)).tobytes() != raw_bytes(other[box.slices].contiguous()).tobytes():
                raise VerificationError(
                    f"torch's own reader gives other values for {leaf.name} than fsdp-convert does. "
                    "Keep the checkpoint, and report this as a bug."
                )
        leaf.release()
    return Check("second reading", "passed", f"torch's own reader agrees on {counted(len(leaves), 'tensor')}")
