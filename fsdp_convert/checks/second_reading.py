"""The `full` level's second reading of the checkpoint, by the format's own library."""

from collections.abc import Iterable

from fsdp_convert.checks.running import assigning_blame
from fsdp_convert.checks.streaming import require_memory
from fsdp_convert.distributed.group import Group
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.example_input import CannotRun
from fsdp_convert.messages import counted
from fsdp_convert.reports import Check
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored, leaves


def check_second_reading(tensors: Iterable[Lazy], group: Group) -> Check:
    """Our reader against one that shares none of its code. Each rank takes some of the tensors."""
    stored = [leaf for leaf in leaves(tensors) if leaf.numel]
    results = group.scatter(_read_twice, [stored[rank :: group.size] for rank in range(group.size)])
    if obstacle := next((obstacle for _, obstacle in results if obstacle), None):
        return Check("second reading", "not run", obstacle)
    if not (count := sum(count for count, _ in results)):
        return Check("second reading", "not applicable", "torch has no reader that takes this layout safely")
    share = f"{count:,} of " if count < len(stored) else ""
    return Check("second reading", "passed", f"torch's own reader agrees on {share}{counted(len(stored), 'tensor')}")


def _read_twice(group: Group, stored: list[Stored]) -> tuple[int, str | None]:
    """How many tensors were compared, and what stopped that, if anything did."""
    count = 0
    for leaf in stored:
        group.check()
        try:
            with assigning_blame():
                require_memory(2 * leaf.nbytes, leaf.name)
                other = leaf.chunks.second_reading(leaf)
        except CannotRun as error:
            return count, str(error)
        if other is None:
            continue
        for box in leaf.bands():
            if raw_bytes(leaf.read(box)).tobytes() != raw_bytes(other[box.slices].contiguous()).tobytes():
                raise VerificationError(
                    f"torch's own reader gives other values for {leaf.name} than fsdp-convert does. "
                    "Keep the checkpoint, and report this as a bug."
                )
        leaf.release()
        count += 1
    return count, None
