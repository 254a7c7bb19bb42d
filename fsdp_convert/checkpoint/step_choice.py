"""Which of a run's steps --step means."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PureWindowsPath

from fsdp_convert.checkpoint.checkpoint import OpenedStep, open_checkpoint
from fsdp_convert.checkpoint.file_names import is_secondary, position_of
from fsdp_convert.checkpoint.search import find_steps
from fsdp_convert.checkpoint.steps import Step, trainer_state
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import Unfinished
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place


def choose_checkpoints(
    place: Place, wanted: str | tuple[int, ...] | None, select: str | None, given: Collection[Place] = ()
) -> Iterator[OpenedStep]:
    """Open the wanted steps one at a time. `wanted` is their numbers, `last`, `best`, `all`, or None for the last."""
    shared = Notes()
    steps, is_run = find_steps(place, wanted is not None, shared)

    def attempt(step: Step | int) -> OpenedStep:
        notes, name = Notes(shared), f"step {step}"
        try:
            found = numbered_step(place, steps, step, notes) if isinstance(step, int) else step
            name, found = found.name, found.snapshot()
            if is_run and (sign := found.why_unfinished()):
                raise Unfinished(f"{found.place} is an unfinished save: {sign}. To try it anyway, pass its path.")
            return OpenedStep(name, open_checkpoint(found, select, notes, given), notes)
        except CheckpointError as error:
            return OpenedStep(name, error, notes)

    if isinstance(numbers := (best_step(steps, shared),) if wanted == "best" else wanted, tuple):
        yield from map(attempt, numbers)
        return
    # The newest saves may still be in progress. An older one that has an index and cannot be read is a failure.
    skipped: list[OpenedStep] = []
    while isinstance((newest := attempt(last := steps.pop())).outcome, CheckpointError):
        skipped.append(newest)
        if not steps:
            yield skipped[0]
            return
    others = [*steps, *(last.run.unnumbered() if last.run else [])]
    if wanted == "all":
        for opened in map(attempt, others):
            if isinstance(opened.outcome, Unfinished):
                skipped.append(opened)
            else:
                yield opened
    else:
        _note_later_steps(last, others, newest.notes)
    for opened in skipped:
        newest.notes.add(
            "warning", "step-skipped", f"skipped {opened.name}, which is unfinished or damaged: {opened.outcome}"
        )
    yield newest


def numbered_step(run: Place, steps: list[Step], number: int, notes: Notes) -> Step:
    """The checkpoint that `--step NUMBER` means."""
    matching = [step for step in steps if step.number == number]
    if not matching:
        numbers = dict.fromkeys(step.number for step in steps if step.number is not None)
        there = some(numbers, 12) or f"not numbered: pass the path of {some(step.name for step in steps)}"
        raise CheckpointError(f"{run} has no step {number}. Its steps are {there}.")
    *others, step = [step for step in matching if step.position.unit == matching[-1].position.unit]
    if any(other.position != step.position for other in others):
        names = some((match.place.name for match in (*others, step)), 12)
        raise CheckpointError(f"{run} has several checkpoints of step {number}: {names}. Pass the path of one.")
    _note_later_steps(step, others, notes)
    return step


def _note_later_steps(step: Step, others: list[Step], notes: Notes) -> None:
    """Warn of the other checkpoints that may be later than the one that is taken as the last."""
    if later := [other.place.name for other in reversed(others) if _may_be_later(other, step)]:
        text = f"took {step.place.name}, but {some(later)} may be later. To take one of those, pass its path"
        notes.add("warning", "last-step-unclear", text)


def _may_be_later(other: Step, step: Step) -> bool:
    if not position_of(other.place.name):  # such as `final/`
        reached = trainer_state(other.place).get("global_step", math.inf)
        return "best" not in other.name.lower() and bool(reached > (step.number or 0))
    ours, theirs = step.position, other.position
    if ours == theirs:
        return not is_secondary(other.place.name)
    is_dated_later = bool(ours.dates and theirs.dates) and any(theirs.dates[at] > ours.dates[at] for at in (0, -1))
    return ours.unit != theirs.unit or is_dated_later


def best_step(steps: list[Step], notes: Notes) -> int:
    """The step that Trainer judged best, by its latest record. Later steps that this does not cover draw a warning."""
    run = steps[0].place.parent
    of_steps = (_verdict(step.place, step.number or 0) for step in reversed(steps))
    if not (verdicts := list(filter(None, [_verdict(run, 0), next(filter(None, of_steps), None)]))):
        raise CheckpointError(
            f"No trainer_state.json in {run} records a best step, which takes metric_for_best_model "
            "and an evaluation. Pass --step with a number."
        )
    judged, best = max(verdicts)
    if later := [step.name for step in steps if (step.number or 0) > judged and _is_whole(step)]:
        notes.add(
            "warning",
            "best-step-stale",
            f"step {best} was the best up to step {judged}, but {some(later)} may be better: the trainer_state.json "
            "there is damaged, absent or names no best step. Pass --step with a number to choose",
        )
    return best


def _verdict(folder: Place, number: int) -> tuple[int, int] | None:
    """The step of a folder's trainer_state.json, and the best step up to then."""
    state = trainer_state(folder)
    # `best_model_checkpoint` can lag behind `best_global_step`, which older versions do not write.
    named = position_of(PureWindowsPath(str(state.get("best_model_checkpoint"))).name)  # which takes either slash
    best = state.get("best_global_step") or (named and named.number)
    return (state.get("global_step", number), best) if isinstance(best, int) else None


def _is_whole(step: Step) -> bool:
    with suppress(CheckpointError):
        return bool(step.require_models()[0].layout.read())
    return False
