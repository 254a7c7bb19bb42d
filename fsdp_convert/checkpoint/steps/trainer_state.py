"""What transformers' Trainer records in `trainer_state.json`, and the best step by that record."""

from typing import Any

from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.checkpoint.steps.names import step_number
from fsdp_convert.checkpoint.steps.step import Step
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place


def trainer_state(folder: Place) -> dict[str, Any]:
    """Trainer's record, or nothing if it is absent or damaged: the weights do not depend on it."""
    try:
        state = read_json(folder / "trainer_state.json") if (folder / "trainer_state.json").is_file() else {}
    except CheckpointError:
        return {}
    return {key: value for key, value in state.items() if key != "global_step" or isinstance(value, int)}


def _best_in(state: dict[str, Any]) -> int | None:
    """`best_model_checkpoint` can lag behind `best_global_step`, which older versions do not write."""
    named = str(state.get("best_model_checkpoint") or "").replace("\\", "/").rstrip("/").rpartition("/")[2]
    return best if isinstance(best := state.get("best_global_step") or step_number(named), int) else None


def _is_whole(step: Step) -> bool:
    try:
        return bool(step.require_models()[0].layout.read())
    except CheckpointError:
        return False


def best_step(steps: list[Step], notes: Notes) -> int:
    """The step that Trainer judged best, by its latest record. Later steps that this does not cover draw a warning."""
    run = steps[0].place.parent
    records = [(state.get("global_step", 0), _best_in(state)) for state in [trainer_state(run)]]
    for step in reversed(steps):
        if (best := _best_in(state := trainer_state(step.place))) is not None:
            records.append((state.get("global_step", step.number or 0), best))
            break
    if not (verdicts := [(judged, best) for judged, best in records if best is not None]):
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
