"""Entries among the weights that are not the whole tensors that they should be."""

from fsdp_convert.checkpoint.fates import Reason
from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.formats.damage import unsupported
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes


def check_objects(contents: Contents, weights: list[str], roles: dict[str, Reason], notes: Notes) -> None:
    """Objects that could not be read are harmless beside a model, but not within one."""
    nests = {contents.path(key)[:-1] for key in weights}
    for key, kind in contents.foreign.items():
        path = contents.path(key)
        if not weights or ("." in str(path[-1]) and path[:-1] in nests and not key.endswith("._extra_state")):
            raise unsupported(contents.place, key, kind)
        if key not in roles:
            notes.add("note", "object-unread", f"{key} is an object of {kind}, not a tensor, and was left unread")


def check_unsharded(contents: Contents, weights: list[str], notes: Notes) -> None:
    """Tensors that every rank saved whole must be the same on each, or they are really pieces."""
    if any("flat_param" in key for key in weights):
        notes.add(
            "assumption",
            "flat-order-assumed",
            "LOCAL_STATE_DICT stores no names, so the model's class is taken to declare its parameters in the order "
            "that it did in training; the forward check's loss shows whether it does",
        )
        return  # the named pieces beside a flat parameter differ by design
    if ragged := sorted(contents.ragged.intersection(weights)):
        raise CheckpointError(
            f"The ranks in {contents.place} each saved their own piece of {some(ragged)} as a plain tensor, which does "
            "not say where it belongs. Save again with torch.distributed.checkpoint, or without to_local()."
        )
    if divergent := sorted(contents.divergent.intersection(weights)):
        notes.add(
            "warning",
            "ranks-differ",
            f"{some(divergent)}: not sharded, yet different on each rank; rank 0's values are used",
        )
