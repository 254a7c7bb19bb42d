"""Choosing the class that was trained, among those that the base's library offers."""

from collections.abc import Callable
from functools import partial

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.libraries.catalog import candidates
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.fit import Fit, fit_architecture, not_this_model


def choose_class(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Fit:
    """The first candidate among those that the tensors fit best."""
    fits: list[Fit] = []
    offered: list[Architecture] = []
    refusals: list[Callable[[], ModelError]] = []
    for architecture in candidates(checkpoint, base, options, notes):
        offered.append(architecture)
        try:
            fit = fit_architecture(checkpoint, architecture, base, options)
        except ModelError as error:
            refusals.append(partial(ModelError, str(error)))
            continue
        if fit is None:
            refusals.append(partial(not_this_model, checkpoint, architecture, base))
        elif not (fits and _is_remnant(fit, fits[0])):
            fits.append(fit)
            if len(offered) == 1 and fit.misfit == (0, 0):
                break
    if not fits:
        raise refusals[0]()
    best = min(fits, key=lambda fit: fit.misfit)
    _report(best, fits, offered[0], notes)
    return best


def _is_remnant(fit: Fit, first: Fit) -> bool:
    """Whether `fit` is a smaller class that only matches what is left of `first` when frozen parts were not saved.

    Had the smaller class been trained, its tensors would not lie where the larger class keeps that part.
    """
    if fit.is_peft or first.strays or first.outside or not first.missing:
        return False
    if fit.architecture.backbone is None and first.architecture.backbone is None:  # T5 keeps its backbone at the top
        return first.missing == [first.architecture.embeddings[1]]
    is_deeper = fit.prefix != first.prefix and fit.prefix.startswith(first.prefix)
    return is_deeper or (fit.prefix == first.prefix and first.placed.is_direct and not fit.placed.is_direct)


def _report(best: Fit, fits: list[Fit], first: Architecture, notes: Notes) -> None:
    name, named = best.architecture.class_name, best.base.named_class
    if not best.architecture.is_named and named:
        absent = fits[0].missing if fits[0].architecture is first and not best.is_peft else []
        lacking = f", and it lacks {some(absent, 2)}" if absent and best.prefix == fits[0].prefix else ""
        notes.add(
            "assumption",
            f"the class is {name}, going by the tensors' names alone (the base is {named}{lacking}). A module of "
            "your own with the same names may compute something else; --model-class chooses",
        )
    elif not best.architecture.is_named:
        notes.add("assumption", f"the class is {name}, going by the tensors' names alone; --model-class chooses")
    elif named not in (name, None):
        notes.add("correction", f"architectures {named} -> {name}")
    others = [fit.architecture.class_name for fit in fits if fit is not best and fit.misfit == best.misfit]
    rivals = [other for other in others if not other.endswith("ForMultipleChoice")]
    if rivals and best.architecture is not first:
        notes.add("warning", f"the tensors fit {some(rivals)} as well as {name}; --model-class chooses")
    if best.other_models and best.checkpoint.select is None:
        notes.add("note", f"took the main model; --select takes {some(best.other_models.values())}")
    for note in best.renamed.notes:
        notes.add(note.kind, note.text)
