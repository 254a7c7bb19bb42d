"""The `watch` verb: convert each step of a running job as soon as it is whole."""

import gc
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.checkpoint import OpenedStep
from fsdp_convert.checkpoint.file_names import FileKind, file_kind
from fsdp_convert.checkpoint.steps import Step, trainer_state
from fsdp_convert.commands.convert import check_push, pushed
from fsdp_convert.commands.executing import Commands
from fsdp_convert.commands.polling import POLL_SECONDS, NewStep, StepPoller
from fsdp_convert.errors import CheckpointError, ConversionError, MissingOption
from fsdp_convert.formats.damage import Unfinished
from fsdp_convert.messages import cause, some
from fsdp_convert.options import StrPath, WatchOptions
from fsdp_convert.pipeline import convert
from fsdp_convert.publish.identity import model_files, write_mark
from fsdp_convert.publish.record import RECORD, file_faults, read_record
from fsdp_convert.reports import Report
from fsdp_convert.run import Run, output_of
from fsdp_convert.storage.store import Place

LATE_FILE_SECONDS = 30.0  # that a callback may take to add a config to a step whose weights are whole


def watch_run(path: StrPath, options: WatchOptions, run: Run) -> list[Report]:
    """Run until training's last step, until --idle-timeout passes with nothing new, or until an interrupt."""
    session = _Session(StepPoller(run.place(path)), Commands(options.exec_words(), run.progress), options, run)
    try:
        with suppress(KeyboardInterrupt), session.poller:
            check_push(options)  # a mistake in these would fail every step, perhaps hours from now
            if options.base is not None and not options.raw:
                run.bases.open(options.base, options.base_revision, options.subfolder)
            session.convert_until_done()
    finally:
        with suppress(KeyboardInterrupt):
            session.commands.close()
        session.report_commands()
    session.report_leftovers()
    if session.poller.newest is None:
        problem = session.poller.problem or "It holds no numbered checkpoint. Pass the run's folder."
        raise CheckpointError(f"No step was saved in {session.poller.run_folder} while watching. {problem}")
    return session.reports


@dataclass
class _Session:
    poller: StepPoller
    commands: Commands
    options: WatchOptions
    run: Run
    reports: list[Report] = field(default_factory=list)
    converted: dict[str, set[str]] = field(default_factory=dict)  # each step with a right output, and its files' marks
    settled: set[str] = field(default_factory=set)  # the steps whose last report was no failure
    blocked: dict[str, tuple[Step, ConversionError]] = field(default_factory=dict)  # further files may cure these
    ends_training: dict[str, bool] = field(default_factory=dict)
    current: NewStep | None = None

    def convert_until_done(self) -> None:
        while new_step := self._next_step():
            self.current = new_step
            try:
                self._handle(new_step)
            finally:
                new_step.close()
            self.current = None
            gc.collect(1)  # a step's tensors and modules form cycles, and the command line collects rarely

    def _next_step(self) -> NewStep | None:
        """A step whose command is pending has to wait, so that its output is not replaced under that command."""
        self.run.progress.stage(f"waiting for the next step in {self.poller.run_folder}")
        active_at = time.monotonic()
        self.report_commands()
        while (new_step := self.poller.take(busy=self.commands.pending)) is None:
            self.run.group.check()
            self._report_lost()
            self.report_commands()
            may_end = time.monotonic() - active_at >= self._timeout() and not self.commands.pending
            if may_end and not self.poller.waiting():
                self.poller.look(into_all=True)
            if self.poller.waiting():
                active_at = time.monotonic()
            elif may_end:
                break
            time.sleep(POLL_SECONDS)
        return new_step

    def _timeout(self) -> float:
        """The seconds with nothing new after which to end. A step that lacks only a late file gets time to gain it."""
        newest, given = self.poller.newest or "", self.options.idle_timeout
        if self.ends_training.get(newest):
            return 0 if newest in self.converted else LATE_FILE_SECONDS if given is None else given
        needs_option = any(isinstance(problem, MissingOption) for _, problem in self.blocked.values())
        return min(math.inf if given is None else given, LATE_FILE_SECONDS if needs_option else math.inf)

    def _handle(self, new_step: NewStep) -> None:
        step = new_step.step
        self.blocked.pop(step.name, None)
        self.ends_training[step.name] = not new_step.unfinished and _ends_training(step)
        if new_step.given_up:
            if step.name not in self.converted:
                self._fail(step, f"{step.name} was missed: training deleted it, and {new_step.given_up}.")
        elif new_step.unfinished:
            self._wait_for(step, Unfinished(f"{step.place} has not been saved whole: {new_step.unfinished}."))
        elif isinstance((opened := self.run.open(step, self.options)).outcome, CheckpointError):
            self._wait_for(step, opened.outcome)
        else:
            self._report_lost(before=step)
            try:
                self._convert(opened, new_step)
            except MissingOption as error:
                self.blocked[step.name] = (step, error)
            except ConversionError as error:
                self._fail(step, str(error))
            except Exception as error:
                self._fail(step, f"Unexpected {cause(error)}. Run convert --verbose on it, and report it as a bug.")

    def _wait_for(self, step: Step, problem: CheckpointError) -> None:
        if step.name not in self.converted:  # or else it is being deleted or saved again, and its output stands
            self.blocked[step.name] = (step, problem)

    def _convert(self, opened: OpenedStep, new_step: NewStep) -> None:
        """A save that only gains files replaces its own output. Another save needs --overwrite.

        What comes late may be a config, or the master weights: Trainer writes their rounded copy first.
        While only some of the model's files are new, the step may be a mix of two saves, however long the pause.
        """
        name, files = opened.name, model_files(opened.checkpoint())
        output = output_of(f"hf-{name}", self.options)
        folder = self.run.place(output).snapshot()
        recorded = _recorded_writes(folder, files)
        earlier = self.converted.get(name) or recorded or new_step.first_writes(files)
        rewritten = [file for file in files if write_mark(file) not in earlier]
        marks = {*map(write_mark, files), *(mark for _, mark in new_step.files.values())}
        is_repeat = name in self.converted and self.converted[name] <= marks
        may_be_mixed = not is_repeat and 0 < len(rewritten) < len(files)
        if is_repeat and not rewritten and not folder.entries:
            return  # the user has used the output and deleted it
        if may_be_mixed and not recorded:
            self._wait_for(new_step.step, Unfinished(_partly_rewritten(name, rewritten, files)))
            return
        may_replace = (self.options.overwrite and not may_be_mixed) or (is_repeat and _is_unedited(folder))
        try:
            report = convert(opened, output, replace(self.options, skip_existing=True, overwrite=may_replace), self.run)
        except ConversionError:
            if not may_be_mixed:
                raise
            self.run.progress.warning(f"{output} is kept: {_partly_rewritten(name, rewritten, files)}")
            return
        self.converted[name] = set(map(write_mark, files))
        if report.status != "skipped" or name not in self.settled:
            finished = pushed(report, self.options, self.run)  # first, since the command may move the output
            if not self.options.dry_run:
                self.commands.start(name, opened.checkpoint().step, report, folder.snapshot())
            self._finish(name, finished)

    def report_commands(self) -> None:
        for name, report in self.commands.failures():
            self._finish(name, report)

    def _fail(self, step: Step, error: str) -> None:
        output = output_of(f"hf-{step.name}", self.options)
        self._finish(step.name, Report(status="failed", output=output, error=error))

    def _finish(self, name: str, report: Report) -> None:
        (self.settled.discard if report.status == "failed" else self.settled.add)(name)
        self.run.progress.finished(report)
        if self.options.on_report:
            self.options.on_report(report)
        self.reports.append(replace(report, unused={}))  # which can name every tensor, for every step of a long run

    def _report_lost(self, before: Step | None = None) -> None:
        """A blocked step may still be being saved, until it is deleted, or it has an index and a later one is whole."""
        waiting = {new_step.step.name for new_step in self.poller.waiting()}
        for step, problem in list(self.blocked.values()):
            is_earlier = before is not None and (step.number or 0) < (before.number or 0)
            is_overtaken = is_earlier and not isinstance(problem, Unfinished)
            if step.name not in waiting and (is_overtaken or not self.poller.exists(step)):
                missed = "" if is_overtaken else f"{step.name} was missed: it was deleted before it was seen whole. "
                self._give_up(step, missed)

    def _give_up(self, step: Step, preface: str = "") -> None:
        _, problem = self.blocked.pop(step.name)
        if isinstance(problem, MissingOption):
            raise problem  # every later step would need it too
        self._fail(step, f"{preface}{problem}")

    def report_leftovers(self) -> None:
        for step, problem in list(self.blocked.values()):
            if isinstance(problem, MissingOption) or self.ends_training[step.name]:
                self._give_up(step)
            else:
                self.run.progress.warning(f"{step.name} is unfinished or damaged, and was not converted: {problem}")
        left = [new_step.step for new_step in (self.current, *self.poller.waiting()) if new_step]
        if lost := [step.name for step in left if not self.poller.exists(step)]:
            self.run.progress.warning(f"missed {some(lost, 8)}: already deleted by training when watch was stopped")


def _ends_training(step: Step) -> bool:
    """Whether Trainer's state says that no step will follow. Its wish to stop does not, since pre-emption sets that."""
    state = trainer_state(step.place)
    with suppress(KeyError, TypeError):
        if 0 < state["max_steps"] <= state["global_step"]:
            return True
        stopper = state["stateful_callbacks"]["EarlyStoppingCallback"]
        patience, waited = stopper["args"]["early_stopping_patience"], stopper["attributes"]
        return bool(waited["early_stopping_patience_counter"] >= patience)
    return False


def _recorded_writes(output: Place, files: list[Place]) -> set[str]:
    """The marks of the files that an output was made from. Where its record has none, those that are older than it."""
    with suppress(ConversionError):
        if record := read_record(output):
            older = (write_mark(file) for file in files if (file.modified or 0) <= ((output / RECORD).modified or 0))
            return set(str(record.source.get("writes", "")).split() or older)
    return set()


def _is_unedited(output: Place) -> bool:
    """Whether the files beside an output's weights are as they were written."""
    if (record := read_record(output)) is None:
        return False
    files = {name: entry for name, entry in record.files.items() if file_kind(name) is not FileKind.WEIGHTS}
    return not file_faults(output, replace(record, files=files), checksums=True)


def _partly_rewritten(name: str, rewritten: list[Place], files: list[Place]) -> str:
    names = some(file.name for file in rewritten)
    return (
        f"only {len(rewritten)} of the {len(files)} files of {name} were saved again ({names}), "
        "so it may be a mix of two saves. watch waits for the rest. If that was a repair, use convert --overwrite."
    )
