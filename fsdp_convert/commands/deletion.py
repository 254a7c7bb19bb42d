"""`verify DIR --against RUN`: check every step's output, and say which steps can then be deleted."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.step_choice import best_step, numbered_step
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.checks.losses import TORCH_SUFFIXES, all_files, find_dependents, has_known_optimizer, is_state_file
from fsdp_convert.commands.against import as_recorded, compare_output
from fsdp_convert.commands.verify import check_alone, with_checksums
from fsdp_convert.errors import CheckpointError, ConversionError
from fsdp_convert.formats.archive import Archive
from fsdp_convert.formats.damage import parsing
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.publish.record import RECORD, read_record
from fsdp_convert.reports import Deletion, Notes, VerifyReport
from fsdp_convert.run import Run
from fsdp_convert.storage.store import Place


def verify_run(folder: Place, outputs: list[Place], against: StrPath, options: VerifyOptions, run: Run) -> VerifyReport:
    """An output that fails is reported and the rest go on. Nothing is deleted."""
    if not (steps := run.steps(against)):
        raise CheckpointError(
            f"{folder} holds several outputs, and {run.place(against)} is not a run folder. Pass the run folder as "
            "--against, or one of the outputs in place of their folder."
        )
    left, reports, verdicts, notes = {output.name: output for output in outputs}, [], [], Notes()
    needed = _needed_steps(steps, outputs, options, run)
    for step in _wanted(steps, options):
        verdict = Deletion(step=step.number, path=str(step.place), size=step.size)
        if (output := left.pop(f"hf-{step.name}", None)) is None:
            verdicts.append(replace(verdict, reason=f"it has no output in {folder}"))
            continue
        run.progress.stage(f"verifying {output}")
        report, shortfall = _compare(output, step, options, run)
        reports.append(report)
        verdicts.append(replace(verdict, loses=report.only_in_checkpoint, reason=shortfall or needed.get(step.name)))
    if left and options.steps() in (None, "all"):
        notes.add(
            "note",
            "output-without-step",
            f"{some(left)}: not one step of this run as it is now, so checked by checksums alone",
        )
        reports += [check_alone(output, options) for output in left.values() if RECORD in output.entries]
    safe = [verdict for verdict in verdicts if not verdict.reason]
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


def _compare(output: Place, step: Step, options: VerifyOptions, run: Run) -> tuple[VerifyReport, str | None]:
    """The report on an output, and the reason why that output cannot stand in for its step, if there is one."""
    try:
        record = read_record(output)
        options = as_recorded(options, record) if record else options
        report, losses = compare_output(output, [run.open(step.snapshot(), options)], record, options, run)
        report = with_checksums(report, output, record, options)
    except ConversionError as error:
        failure = f"{output} fails against {step.name}: {error}"
        return VerifyReport(output=str(output), error=failure), "its output failed verification"
    finally:
        output.store.close_files()
    if losses.unaccounted:
        return report, f"deleting it would lose {'; '.join(losses.unaccounted)}"
    warnings = [note.text for note in report.notes if note.kind == "warning"]
    warnings += [note.get("text", "") for note in (record.notes if record else ()) if note.get("kind") == "warning"]
    return report, f"its output draws a warning: {warnings[0]}" if warnings else None


def _needed_steps(steps: list[Step], outputs: list[Place], options: VerifyOptions, run: Run) -> dict[str, str]:
    """The steps that are needed however good their outputs are, by name, each with the reason."""
    needed = dict(_not_superseded(steps, options, run))
    # Trainer loads its best step when it ends, and a run that resumes from an earlier step goes by that one's record.
    for end in (index + 1 for index, step in enumerate(steps) if step.name in needed or step is steps[-1]):
        with suppress(CheckpointError):
            best = best_step(steps[:end], Notes())
            needed = {step.name: "Trainer judged it the best step" for step in steps if step.number == best} | needed
    kept = [steps[0].place.parent, *outputs, *map(run.place, options.paths().values())]
    dependents = find_dependents([step.place for step in steps], kept)
    for step in steps:
        if step.place in dependents:
            needed.setdefault(step.name, f"{dependents[step.place]} depends on it")
    return needed


def _not_superseded(steps: list[Step], options: VerifyOptions, run: Run) -> Iterator[tuple[str, str]]:
    """The steps that no later one replaces for going on with training, each with the reason."""
    later = _LaterSteps(steps)
    for step in (step.snapshot() for step in reversed(steps)):
        run.progress.stage(f"reading {step.name}")
        try:
            with run.open(step, options).checkpoint() as checkpoint:
                reason = later.why_needed(step, checkpoint)
        except CheckpointError as error:
            reason = str(error)
        if reason:
            yield step.name, reason


@dataclass
class _LaterSteps:
    """What the steps that were seen so far hold, going back from the last."""

    run: list[Step]
    tensors: set[str] = field(default_factory=set)
    resumable: list["_TrainingState"] = field(default_factory=list)

    def why_needed(self, step: Step, checkpoint: Checkpoint) -> str | None:
        """Why these steps cannot replace the one before them, which is then counted among them."""
        if unfinished := step.why_unfinished():
            return f"its save did not finish: {unfinished}"
        only_here = checkpoint.tensors.keys() - self.tensors if self.tensors else set()
        self.tensors.update(checkpoint.tensors)
        state = _TrainingState.of(step, checkpoint)
        if state.has_optimizer and not any(later.covers(state) for later in self.resumable):
            if problem := _why_not_resumable(step, checkpoint, self.run):
                return f"no later step is shown to resume, and neither is this one: {problem}"
            self.resumable.append(state)
            if len(self.resumable) > 1:
                return "it holds files of training state that the later steps lack"
            return "it is the latest step that training can resume from"
        return f"later steps lack {some(sorted(only_here))}, and may rely on it for those" if only_here else None


@dataclass(frozen=True)
class _TrainingState:
    has_optimizer: bool
    world_size: int
    files: Counter[str]  # by their paths without numbers, which count ranks and steps

    @classmethod
    def of(cls, step: Step, checkpoint: Checkpoint) -> "_TrainingState":
        paths = [path for path in all_files(step.place) if is_state_file(path)]
        has_optimizer = has_known_optimizer(checkpoint) or any("optim" in path for path in paths)
        files = Counter(re.sub(r"[-_]?\d+", "", path) for path in paths)
        return cls(has_optimizer, checkpoint.contents.world_size, files)

    def covers(self, earlier: "_TrainingState") -> bool:
        """Whether no scheduler or rank's random state is missing here, as when a job is killed while it saves."""
        if self.world_size == earlier.world_size:
            return self.files >= earlier.files
        return self.files.keys() >= earlier.files.keys()


def _why_not_resumable(step: Step, checkpoint: Checkpoint, steps: list[Step]) -> str | None:
    """Read the weights and all the training state, and compare them with the checksums that were saved."""
    if unfinished := step.why_unfinished(like=steps):
        return unfinished
    if not has_known_optimizer(checkpoint):
        return "its optimizer's state is in no known layout"
    try:
        optimizer = checkpoint.optimizer() if checkpoint.optimizer else checkpoint.contents
        for key in optimizer.values:
            if "param_groups" in key:
                optimizer.values[key]()
        for tensor in {*checkpoint.contents.tensors.values(), *optimizer.tensors.values()}:
            for box in tensor.blocks():
                tensor.read(box)
            tensor.release_all()
        for path, file in all_files(step.place).items():
            if is_state_file(path) and path.endswith(TORCH_SUFFIXES):
                with parsing(file):
                    for entry in Archive(file).storages():
                        entry.storage().verify(path)
    except CheckpointError as error:
        return str(error)
    return None
