"""A run folder's checkpoints in the order of training, and the doubts that their names leave about it."""

import math
import re
from typing import Any

from fsdp_convert.checkpoint.file_names import is_archive, is_secondary
from fsdp_convert.checkpoint.layouts.folder import is_export, loose_files
from fsdp_convert.checkpoint.steps.names import progress_of
from fsdp_convert.checkpoint.steps.step import Step
from fsdp_convert.checkpoint.steps.trainer_state import trainer_state
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_UNNUMBERED = re.compile(r"((checkpoint|ckpt|model)[-_])?(last|latest|final|best)([-_.].*)?", re.IGNORECASE)


def _entries(folder: Place) -> list[str]:
    return [*folder.folders(), *loose_files(folder)]


def list_steps(folder: Place, notes: Notes) -> list[Step]:
    """The entries whose names give a step, an epoch or a date, the earliest first."""
    named = [Step(folder / name) for name in _entries(folder) if progress_of(name)]
    names = {step.place.name for step in named}
    steps = []
    for step in named:
        if original := _exported_from(step, names):
            notes.add(
                "note",
                "not-a-step",
                f"{step.place.name} is not taken for a step, as {original} is; for it, pass its path",
            )
        elif step.progress.unit or _is_dated_checkpoint(step):
            steps.append(step)
    unpacked = {step.progress for step in steps}
    archives = [Step(folder / name) for name in folder.files() if is_archive(name) and progress_of(name)]
    steps += [archive for archive in archives if archive.progress not in unpacked]
    if unnumbered := [name for name in _entries(folder) if _UNNUMBERED.fullmatch(name) and not progress_of(name)]:
        notes.add(
            "note",
            "unnumbered-step",
            f"{some(unnumbered)}: no step in the name. To take one as the last, pass its path",
        )
    by_epoch = all(step.progress.epoch is not None for step in steps if step.progress.step is not None)
    return sorted(steps, key=lambda step: _order(step, by_epoch))


def unnumbered_steps(folder: Place) -> list[Step]:
    """Checkpoints such as `final/` and `last.ckpt`, less exports and links to the run's steps."""
    places = [folder / name for name in _entries(folder) if _UNNUMBERED.fullmatch(name) and not progress_of(name)]
    steps = [Step(place) for place in places if not (place.local and place.local.is_symlink())]
    return [step for step in steps if step.models and not is_export(step.place)]


def _exported_from(step: Step, names: set[str]) -> str | None:
    """The step that a folder such as `checkpoint-500-merged` or `checkpoint-500-logs` was made from."""
    name = step.place.name
    original = next((name[: gap.start()] for gap in re.finditer(r"[-_. ]", name) if name[: gap.start()] in names), None)
    is_same_step = original and progress_of(original) == step.progress
    return original if is_same_step and (is_export(step.place) or not step.models) else None


def _is_dated_checkpoint(step: Step) -> bool:
    """Whole runs and their logs have dated names as well."""
    if any(map(progress_of, step.place.folders())):
        return False
    return not step.place.name[0].isdigit() or bool(step.models)


def _order(step: Step, by_epoch: bool) -> tuple[Any, ...]:
    """Epochs come before steps, since some scripts count steps within each epoch. The plainest of equals is last."""
    progress, name = step.progress, step.place.name
    epoch = (progress.epoch or 0) if by_epoch or progress.step is None else 0
    ties = (not is_secondary(name), -len(re.sub(r"\d", "", name)), [int(run) for run in re.findall(r"\d+", name)])
    return progress.unit, epoch, progress.step or 0, progress.dates[:1], *ties


def _may_be_later(other: Step, step: Step) -> bool:
    ours, theirs = step.progress, other.progress
    if ours == theirs:
        return not is_secondary(other.place.name)
    dated_later = bool(ours.dates and theirs.dates) and any(theirs.dates[at] > ours.dates[at] for at in (0, -1))
    return ours.unit != theirs.unit or dated_later


def note_rivals(step: Step, others: list[Step], notes: Notes) -> None:
    """Say which other checkpoints could be meant, when `step` is taken as the last of them."""
    if rivals := [other.place.name for other in reversed(others) if _may_be_later(other, step)]:
        notes.add(
            "warning",
            "last-step-unclear",
            f"took {step.place.name}, but the names do not show that it is later than {some(rivals)}. "
            "To take one of those, pass its path",
        )
    elif twins := [other.place.name for other in others if other.progress == step.progress]:
        notes.add("note", "same-step-twice", f"took {step.place.name}; for {some(twins)}, pass its path")


def note_final_saves(step: Step, notes: Notes) -> None:
    """Warn of checkpoints such as `final/` beside the run's last step, unless their records show them no later."""
    finals = [other for other in unnumbered_steps(step.place.parent) if "best" not in other.name.lower()]
    reached = {other.place.name: trainer_state(other.place).get("global_step", math.inf) for other in finals}
    if later := [name for name, number in reached.items() if number > (step.number or 0)]:
        notes.add(
            "warning",
            "last-step-unclear",
            f"took {step.place.name}, but {some(later)} may be later. To take that, pass its path",
        )


def numbered_step(run: Place, steps: list[Step], number: int, notes: Notes) -> Step:
    """The checkpoint that `--step NUMBER` means."""
    matching = [step for step in steps if step.number == number]
    if not matching:
        numbers = dict.fromkeys(step.number for step in steps if step.number is not None)
        there = some(numbers, 12) or f"not numbered: pass the path of {some(step.name for step in steps)}"
        raise CheckpointError(f"{run} has no step {number}. Its steps are {there}.")
    *others, step = [step for step in matching if step.progress.unit == matching[-1].progress.unit]
    if any(other.progress != step.progress for other in others):
        names = some((match.place.name for match in (*others, step)), 12)
        raise CheckpointError(f"{run} has several checkpoints of step {number}: {names}. Pass the path of one.")
    note_rivals(step, others, notes)
    return step
