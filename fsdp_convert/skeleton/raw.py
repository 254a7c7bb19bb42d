"""The skeleton of `--raw`: a checkpoint's tensors under the names that `load_state_dict` takes."""

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.fates import Fates, Reason
from fsdp_convert.errors import CheckpointError
from fsdp_convert.libraries.raw import Raw
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.flat import has_flat_parameters
from fsdp_convert.skeleton.optimizer import evaluation_weights
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.skeleton.skipping import check_replicas, may_be_buffer
from fsdp_convert.tensors.lazy import Lazy


def raw_skeleton(checkpoint: Checkpoint, notes: Notes, *, resumes: bool = False) -> Skeleton:
    tensors = checkpoint.tensors if resumes else evaluation_weights(checkpoint, notes)
    chosen, fates = {key: tensors[key] for key in _selected(checkpoint)}, Fates()
    fates.add((tensor for key, tensor in checkpoint.tensors.items() if key not in chosen), Reason.NOT_SELECTED)
    sections = {checkpoint.sections[key] for key in chosen}
    prefix = sections.pop() if len(sections) == 1 else ""
    weights = {key.removeprefix(prefix): tensor for key, tensor in chosen.items()}
    if has_flat_parameters(weights):
        notes.add(
            "warning",
            "flat-parameters",
            "the tensors are FSDP's flat parameters, which only --base can cut back into named ones",
        )
    else:
        check_replicas(checkpoint, weights.values(), filter(may_be_buffer, weights.values()), notes)
    if not checkpoint.contents.has_whole_shapes:
        notes.add(
            "warning",
            "no-whole-shapes",
            "these files store no whole shapes, so without --base a lost last rank cannot be noticed",
        )
    architecture = Raw({}, "", checkpoint.name, stored_shapes={name: tensor.shape for name, tensor in weights.items()})
    return Skeleton((checkpoint,), architecture, Base.absent(checkpoint), prefix, weights, fates, notes)


def _selected(checkpoint: Checkpoint) -> dict[str, Lazy]:
    if checkpoint.select is None:
        return checkpoint.tensors
    sections = {key: f".{section or 'model.'}" for key, section in checkpoint.sections.items()}
    if chosen := {key: t for key, t in checkpoint.tensors.items() if f".{checkpoint.select}." in sections[key]}:
        return chosen
    parts = some(sorted({section.strip(".") for section in sections.values()}))
    raise CheckpointError(
        f"--select {checkpoint.select} does not name a part of {checkpoint.place}. It holds: {parts}."
    )
