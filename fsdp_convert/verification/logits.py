"""The `full` level's comparison in logits: the written model against the one in the checkpoint."""

import torch

from fsdp_convert.engine.devices import choose_device, run_sharded
from fsdp_convert.engine.live import load_live
from fsdp_convert.errors import ConversionError, VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.probe import Probe
from fsdp_convert.messages import some
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check
from fsdp_convert.verification.configs import config_changes
from fsdp_convert.verification.running import Runner, attempt
from fsdp_convert.verification.streaming import require_memory


def _has_room(group: Group, size: int, choice: str) -> bool:
    share = size // group.size
    if choice != "cpu" and choose_device("auto", group, share).type == "cuda":
        return True
    return choice != "cuda" and not attempt(lambda: require_memory(share * group.local_size, "the sharded model"))


def _sharded_logits(group: Group, assembly: Assembly, probe: Probe, choice: str) -> torch.Tensor:
    model = load_live(group, assembly, choice, dtype=torch.float32)
    return run_sharded(group, lambda: probe.run(model, next(model.parameters()).device))


def _on_all_ranks(group: Group, assembly: Assembly, probe: Probe, choice: str) -> torch.Tensor | None:
    """The logits of the model sharded over the group, if it fits there and FSDP can run it."""
    size = 4 * sum(tensor.numel for tensor in set(assembly.tensors()))
    try:
        if group.size == 1 or not all(group.run(_has_room, size, choice)):
            return None
        return group.run(_sharded_logits, assembly, probe, choice)[0]
    except ConversionError:
        return None


def _distance(first: torch.Tensor, second: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether the order of float32 sums can explain it."""
    if first.shape != second.shape:
        return float("inf"), False
    first, second = (values.masked_fill(values < -1e30, 0.0) for values in (first, second))
    distance = float((first - second).abs().max())
    return distance, distance <= 1e-3 * max(0.1, float(first.abs().max()))


def check_logits(
    written: Assembly, unrounded: Assembly | None, trained: Assembly, probe: Probe, runner: Runner
) -> Check:
    """`unrounded` is a rounded output's config with the exact weights: rounding would hide a wrong config."""
    expected = runner.run(trained, probe.run)
    if isinstance(expected, str):
        return Check("logits", "not run", f"the model cannot run here ({expected})")
    sharded = _on_all_ranks(runner.group, written, probe, runner.device)
    found = runner.run(written, probe.run) if sharded is None else sharded
    exact = runner.run(unrounded, probe.run) if unrounded else found
    if isinstance(found, str) or isinstance(exact, str):
        return Check("logits", "not run", f"the output cannot run here ({found if isinstance(found, str) else exact})")
    distance, is_close = _distance(expected, exact)
    if not is_close and (runner.group.size > 1 or (runner.device != "cpu" and torch.cuda.is_available())):
        alone = Runner(Group(), "cpu", runner.notes)  # a mismatch counts only if the CPU of one rank repeats it
        return check_logits(written, unrounded, trained, probe, alone)
    if not is_close:
        changes = config_changes(written, trained)
        raise VerificationError(
            f"The output's logits differ from the checkpoint's by up to {distance:.2g}, though its tensors match, "
            f"so its config is not the one that was trained with{f' ({some(changes)})' * bool(changes)}. "
            "Keep the checkpoint, and convert it again."
        )
    ranks = "" if sharded is None else f", sharded over {runner.group.size} ranks"
    how = (", by rounding" if unrounded else "") + ranks
    return Check("logits", "passed", f"logits within {_distance(expected, found)[0]:.1g} of the checkpoint's{how}")
