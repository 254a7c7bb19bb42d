"""`verify DIR --against RUN`: check every step's output, and say which steps can then be deleted."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fsdp_convert.checkpoint.steps import Step, best_step
from fsdp_convert.checkpoint.steps.run_folder import numbered_step
from fsdp_convert.commands.against import Losses, as_recorded, compare_output
from fsdp_convert.commands.run import Run
from fsdp_convert.commands.verify import check_alone, with_checksums
from fsdp_convert.errors import CheckpointError, ConversionError
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.publish.record import RECORD, read_record
from fsdp_convert.reports import Deletion, Notes, VerifyReport
from fsdp_convert.storage.store import Place


def verify_run(folder: Place, outputs: list[Place], against: StrPath, options: VerifyOptions, run: Run) -> VerifyReport:
    """An output that fails is reported and the rest go on. Nothing is deleted."""
    if not (steps := run.steps(against)):
        raise CheckpointError(
            f"{folder} holds several outputs, and {run.place(against)} is not a run folder. Pass the run folder as "
            "--against, or one of the outputs in place of their folder."
        )
    left, reports, verdicts, notes = {output.name: output for output in outputs}, [], [], Notes()
    resumed_from = _last_resumable(steps, options, run)
    for step in _wanted(steps, options):
        verdict = Deletion(step=step.number, path=str(step.place), size=step.size)
        if (output := left.pop(f"hf-{step.name}", None)) is None:
            verdicts.append(replace(verdict, reason=f"it has no output in {folder}"))
            continue
        run.progress.stage(f"verifying {output}")
        report, losses = _compare(output, step, options, run)
        reason = _why_needed(step, output, report, losses, options)
        if step is resumed_from and not (report.error or losses.trained):
            reason = "it is the latest step that training can resume from"
        reports.append(report)
        verdicts.append(replace(verdict, loses=report.only_in_checkpoint, reason=reason))
    if left and options.steps() in (None, "all"):
        notes.add(
            "note",
            "output-without-step",
            f"{some(left)}: not one step of this run as it is now, so checked by checksums alone",
        )
        reports += [check_alone(output, options) for output in left.values() if RECORD in output.entries]
    if safe := [verdict for verdict in verdicts if not verdict.reason]:
        notes.add(
            "note",
            "state-goes-with-step",
            "only the model is compared: a step's scheduler, random state, logs and other files go with it",
        )
    return VerifyReport(
        output=str(folder),
        notes=list(notes),
        outputs=reports,
        safe_to_delete=safe,
        keep=[verdict for verdict in verdicts if verdict.reason],
        freed=sum(verdict.size for verdict in safe),
    )


def _wanted(steps: list[Step], options: VerifyOptions) -> list[Step]:
    wanted = options.steps()
    numbers = (best_step(steps, Notes()),) if wanted == "best" else wanted
    if not isinstance(numbers, tuple):
        return steps[-1:] if wanted == "last" else steps
    return [numbered_step(steps[0].place.parent, steps, number, Notes()) for number in numbers]


def _last_resumable(steps: list[Step], options: VerifyOptions, run: Run) -> Step | None:
    """The latest step with a whole model and a whole optimizer."""
    for step in reversed(steps):
        with suppress(CheckpointError), run.open(step.snapshot(), options).checkpoint() as checkpoint:
            if checkpoint.optimizer and checkpoint.optimizer():
                return step
    return None


def _compare(output: Place, step: Step, options: VerifyOptions, run: Run) -> tuple[VerifyReport, Losses]:
    try:
        record = read_record(output)
        options = as_recorded(options, record) if record else options
        report, losses = compare_output(output, [run.open(step.snapshot(), options)], record, options, run)
        return with_checksums(report, output, record, options), losses
    except ConversionError as error:
        return VerifyReport(output=str(output), error=f"{output} fails against {step.name}: {error}"), Losses()
    finally:
        output.store.close_files()


def _why_needed(step: Step, output: Place, report: VerifyReport, losses: Losses, options: VerifyOptions) -> str | None:
    if report.error:
        return "its output failed verification"
    if losses.trained:
        return f"its output lacks {'; '.join(losses.trained)}"
    if _lies_in(step, [output.local, *((output / name).local for name in output.files())]):
        return "its output lies in it, or links to its files"
    if options.base is not None and _lies_in(step, [Path(options.base).expanduser()]):
        return "the base lies in it"
    if warnings := [note.text for note in report.notes if note.kind == "warning"]:
        return f"its output draws a warning: {warnings[0]}"
    return None


def _lies_in(step: Step, paths: Iterable[Path | None]) -> bool:
    folder = step.place.local
    return folder is not None and any(path and path.resolve().is_relative_to(folder.resolve()) for path in paths)
