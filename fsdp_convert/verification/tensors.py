"""The `tensors` level: names and shapes."""

from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import some
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import Change
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.verification.output import Output


def check_names(output: Output) -> Check:
    _refuse(output, output.faults)
    return Check("tensors", "passed", "names, shapes and finite values")


def check_round_trip(output: Output, skeleton: Skeleton) -> None:
    """transformers' tables are trusted to reverse their own conversions only as far as a sample bears it out."""
    faults = []
    for name in output.converted:
        written, source = output.assembly.weights[name], skeleton.weights.get(name)
        if source and written.numel and not all(_agree(written, source, box) for box in _samples(written)):
            faults.append(f"{name} changes on its way to disk and back")
    _refuse(output, faults)


def _refuse(output: Output, faults: list[str]) -> None:
    if faults:
        raise VerificationError(
            f"{output.folder} would not load as the trained model: {some(faults, 6)}. "
            "--raw consolidates the checkpoint under its own names."
        )


def _samples(tensor: Lazy) -> list[Box]:
    sizes = tuple(min(size, 64) if dim == len(tensor.shape) - 1 else 1 for dim, size in enumerate(tensor.shape))
    return [Box(tuple((full - size) * step // 3 for full, size in zip(tensor.shape, sizes)), sizes) for step in (1, 3)]


def _agree(written: Lazy, source: Lazy, box: Box) -> bool:
    change = Change()
    change.add(source.read(box, written.dtype), written.read(box))
    return change.relative is not None and change.relative < 0.01  # a merge's last bit depends on the block's shape
