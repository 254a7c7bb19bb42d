"""The `tensors` level: names and shapes, and adapters that hold no training."""

import torch

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX
from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check, Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import Change
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored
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


def _zero_rows(tensor: Lazy) -> torch.Tensor:
    rows = ~tensor.read().flatten(1).bool().any(dim=1)
    tensor.release_all()
    return rows


def _rank_rows(tensor: Lazy) -> list[slice]:
    """The rows that each rank saved. A gathered tensor does not show them, but rank 0 has at most the first half."""
    shards = [box.slices[0] for box in tensor.boxes()] if isinstance(tensor, Stored) else []
    shards.append(slice((tensor.shape[0] + 1) // 2, tensor.shape[0]))
    return [rows for rows in shards if rows.stop > rows.start]


def warn_of_dead_adapter(tensors: dict[str, Lazy], notes: Notes) -> None:
    """`lora_B` starts at zero, so zeros that remain were never trained, or never gathered."""
    starts_at_zero = ("lora_B.weight", "lora_embedding_A")  # on an embedding the two factors swap roles
    ups = {name.removeprefix(PEFT_PREFIX): t for name, t in tensors.items() if name.endswith(starts_at_zero)}
    dead, partly = [], []
    for name, tensor in ups.items():
        if (is_zero := _zero_rows(tensor)).all():
            dead.append(name)
        elif any(is_zero[rows].all() for rows in _rank_rows(tensor)):
            partly.append(name)
    if dead:
        effect = "the adapter changes nothing" if len(dead) == len(ups) else "those modules were not trained"
        notes.add(
            "warning",
            "untrained-adapter",
            f"lora_B is all zero in {len(dead)} of {len(ups)} modules ({some(dead, 1)}): {effect}",
        )
    if partly:
        notes.add(
            "warning",
            "adapter-rows-untrained",
            f"lora_B is zero in whole ranks' rows in {counted(len(partly), 'module')} ({some(partly, 1)}): "
            "those ranks' training was lost before the save, or never happened",
        )
