"""The `full` level's comparison in logits: the written model against the one in the checkpoint."""

import torch

from fsdp_convert.engine.live import choose_device, load_live
from fsdp_convert.errors import VerificationError
from fsdp_convert.findings import Check
from fsdp_convert.skeleton.assembly import Assembly
from fsdp_convert.tensors.group import Group
from fsdp_convert.verification.forward import attempt
from fsdp_convert.verification.probe import Probe
from fsdp_convert.verification.streaming import require_memory, streamed_model


def _has_room(group: Group, size: int, choice: str) -> str | None:
    device, share = choose_device(choice, group), size // group.size
    if device.type == "cuda":
        return None if share < 0.8 * torch.cuda.mem_get_info(device)[0] else "it does not fit in the GPUs"
    return attempt(lambda: require_memory(share * group.local_size, "the sharded model"))


def _sharded_logits(group: Group, assembly: Assembly, probe: Probe, choice: str) -> torch.Tensor:
    return probe.run(load_live(group, assembly, choice, dtype=torch.float32), choose_device(choice, group))


def _distance(first: torch.Tensor, second: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether the order of float32 sums can explain it."""
    if first.shape != second.shape:
        return float("inf"), False
    first, second = (values.masked_fill(values < -1e30, 0.0) for values in (first, second))
    distance = float((first - second).abs().max())
    return distance, distance <= 1e-3 * max(0.1, float(first.abs().max()))


def check_logits(
    written: Assembly,
    trained: Assembly,
    merged: Assembly | None,
    is_rounded: bool,
    probe: Probe,
    choice: str,
    group: Group,
) -> Check:
    """`merged` is the merge before rounding, which PEFT's unmerged forward pass of `trained` must match."""
    device = choose_device(choice, group)

    def streamed(assembly: Assembly) -> torch.Tensor | str:
        return attempt(lambda: probe.run(streamed_model(assembly, device), device))

    expected = streamed(trained)
    if isinstance(expected, str):
        return Check("logits", "not run", f"the model cannot run here ({expected})")
    size = 4 * sum(tensor.numel for tensor in set(written.tensors()))
    is_sharded = group.size > 1 and not any(group.run(_has_room, size, choice))
    found = group.run(_sharded_logits, written, probe, choice)[0] if is_sharded else streamed(written)
    for result, must_match in (
        (found, not is_rounded),
        (streamed(merged) if merged and is_rounded else expected, True),
    ):
        if isinstance(result, str):
            return Check("logits", "not run", f"the output cannot run here ({result})")
        distance, is_close = _distance(expected, result)
        if must_match and not is_close:
            raise VerificationError(
                f"The output's logits differ from the checkpoint's by up to {distance:.2g}, though its tensors match, "
                "so its config differs from the one that was trained with. Keep the checkpoint, and convert it again."
            )
    assert isinstance(found, torch.Tensor)
    how = (", by rounding" if is_rounded else "") + (f", sharded over {group.size} ranks" if is_sharded else "")
    return Check("logits", "passed", f"logits within {_distance(expected, found)[0]:.1g} of the checkpoint's{how}")
