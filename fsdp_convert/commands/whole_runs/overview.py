"""`inspect RUN`: one row for each step of a run."""

import math
from contextlib import suppress

from fsdp_convert.checkpoint.records import Records
from fsdp_convert.checkpoint.steps import Step, best_step
from fsdp_convert.commands.run import Run
from fsdp_convert.commands.whole_runs.arrivals import is_optimizer_file
from fsdp_convert.errors import CheckpointError
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes, RunStep


def overview(steps: list[Step], options: SourceOptions, run: Run) -> list[RunStep]:
    """Each step's index is read in turn and dropped, so that memory does not grow with the run."""
    best = None
    with suppress(CheckpointError):
        best = best_step(steps, Notes()) if steps else None
    return [_row(step.snapshot(), best, options, run) for step in steps]


def _row(step: Step, best: int | None, options: SourceOptions, run: Run) -> RunStep:
    run.progress.stage(f"reading {step.name}")
    outcome = run.open(step, options).outcome
    if isinstance(outcome, CheckpointError):
        problem, records = str(outcome), Records((step.place,), None)
        optimizer_size = sum(file.size for file in step.files() if is_optimizer_file(file, step))
    else:
        problem, records, optimizer_size = None, outcome.records, outcome.optimizer_size
    loss = records.last_loss()
    step.place.store.close_files()
    return RunStep(
        step=step.number,
        name=step.name,
        path=str(step.place),
        complete=problem is None,
        size=step.size,
        optimizer_size=optimizer_size,
        loss=loss if loss is not None and math.isfinite(loss) else None,
        best=best is not None and step.number == best,
        problem=problem,
    )
