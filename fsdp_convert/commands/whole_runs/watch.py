"""The `watch` verb: convert each step of a running job as soon as it is whole."""

import gc
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

from fsdp_convert.checkpoint.checkpoint import Checkpoint, Choice
from fsdp_convert.checkpoint.formats.damage import Unfinished
from fsdp_convert.checkpoint.steps import Step, step_number
from fsdp_convert.commands.pipeline import check_push, convert, output_of, pushed
from fsdp_convert.commands.run import Run
from fsdp_convert.commands.whole_runs.arrivals import POLL_SECONDS, Arrival, Arrivals
from fsdp_convert.errors import CheckpointError, ConversionError, MissingOption
from fsdp_convert.messages import cause, some
from fsdp_convert.options import StrPath, WatchOptions
from fsdp_convert.reports import Report


def watch_run(path: StrPath, options: WatchOptions, run: Run) -> list[Report]:
    """Run until --idle-timeout has passed with nothing new, or until an interrupt, which is no failure."""
    session = _Session(Arrivals(run.place(path)), options, run)
    with suppress(KeyboardInterrupt), session.arrivals:
        check_push(options)  # a mistake in these would fail every step, perhaps hours from now
        if options.base is not None and not options.raw:
            run.bases.open(options.base, options.base_revision, options.subfolder)
        session.convert_until_idle()
    session.report_leftovers()
    return session.reports


@dataclass
class _Session:
    arrivals: Arrivals
    options: WatchOptions
    run: Run
    reports: list[Report] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # the names of the steps that this call converted
    numbers: set[int] = field(default_factory=set)  # of the steps that were seen, or have an output
    unreadable: dict[str, tuple[Step, str, bool]] = field(default_factory=dict)  # with why, and if it has an index
    current: Arrival | None = None

    def convert_until_idle(self) -> None:
        outputs = self.run.place(self.options.output or ".").snapshot().folders()
        numbers = (step_number(name.removeprefix("hf-")) for name in outputs if name.startswith("hf-"))
        self.numbers = {number for number in numbers if number is not None}
        while arrival := self._next_arrival():
            self.current = arrival
            try:
                self._handle(arrival)
            finally:
                arrival.close()
            self.current = None
            gc.collect(1)  # a step's tensors and modules form cycles, and the command line collects rarely

    def _next_arrival(self) -> Arrival | None:
        self.run.progress.stage(f"waiting for the next step in {self.arrivals.run_folder}")
        active_at, timeout = time.monotonic(), self.options.idle_timeout
        while (arrival := self.arrivals.take()) is None:
            self.run.group.check()
            self._report_lost()
            is_idle = timeout is not None and time.monotonic() - active_at >= timeout
            if is_idle and not self.arrivals.waiting():
                self.arrivals.look(into_all=True)
            if self.arrivals.waiting():
                active_at = time.monotonic()
            elif is_idle:
                break
            time.sleep(POLL_SECONDS)
        return arrival

    def _handle(self, arrival: Arrival) -> None:
        step = arrival.step
        self.unreadable.pop(step.name, None)
        if arrival.given_up:
            self._fail(step, f"{step.name} was missed: training deleted it, and {arrival.given_up}.")
        elif isinstance((choice := self.run.open(step, self.options)).outcome, CheckpointError):
            if not (step.name in self.written and arrival.is_same_save):  # or else it is converted, and half deleted
                self.unreadable[step.name] = (step, str(choice.outcome), not isinstance(choice.outcome, Unfinished))
        else:
            self._report_lost(before=step)
            self._warn_of_gap(step, choice.outcome)
            self._convert(choice, arrival)
        if step.number is not None:
            self.numbers.add(step.number)

    def _convert(self, choice: Choice, arrival: Arrival) -> None:
        """A step that gains a file after it was converted, such as a late config, replaces its own output."""
        is_repeat = choice.name in self.written
        may_replace = self.options.overwrite or (is_repeat and arrival.is_same_save)
        is_stale = is_repeat and may_replace and arrival.changes_the_model  # the record has no digest of a tokenizer
        options = replace(self.options, skip_existing=not is_stale, overwrite=may_replace)
        try:
            report = convert(choice, output_of(f"hf-{choice.name}", options), options, self.run)
            if report.status == "written":
                self.written.add(choice.name)
            elif is_repeat:
                return
            report = pushed(report, options, self.run)
        except MissingOption:
            raise  # every later step would need it too
        except ConversionError as error:
            self._fail(arrival.step, str(error))
        except Exception as error:
            self._fail(arrival.step, f"Unexpected {cause(error)}. Run convert --verbose on it, and report it as a bug.")
        else:
            self._finish(report)

    def _fail(self, step: Step, error: str) -> None:
        self._finish(Report(status="failed", output=output_of(f"hf-{step.name}", self.options), error=error))

    def _finish(self, report: Report) -> None:
        self.run.progress.finished(report)
        if self.options.on_report:
            self.options.on_report(report)
        self.reports.append(replace(report, unused={}))  # which can name every tensor, for every step of a long run

    def _report_lost(self, before: Step | None = None) -> None:
        """An unreadable step may still be being saved, until it is deleted or a later one is whole."""
        waiting = {arrival.step.name for arrival in self.arrivals.waiting()}
        for step, problem, has_index in list(self.unreadable.values()):
            is_overtaken = before is not None and has_index and (step.number or 0) < (before.number or 0)
            if step.name not in waiting and (is_overtaken or not self.arrivals.exists(step)):
                del self.unreadable[step.name]
                missed = "" if is_overtaken else f"{step.name} was missed: it was deleted before it was seen whole. "
                self._fail(step, missed + problem)

    def _warn_of_gap(self, step: Step, checkpoint: Checkpoint) -> None:
        """Steps that came and went unseen show as a gap in Trainer's `save_steps`, or in the spacing so far."""
        earlier = sorted(number for number in self.numbers if number < (step.number or 0))[-3:]
        spacings = {later - former for former, later in pairwise(earlier)}
        stride = checkpoint.records.trainer_state().get("save_steps")
        if not isinstance(stride, int) or stride < 1 or any(number % stride for number in earlier):
            stride = spacings.pop() if len(earlier) == 3 and len(spacings) == 1 else None
        if earlier and stride and step.number and step.number not in self.numbers:
            gap = range(earlier[-1] + stride, step.number, stride)
            if gap and (step.number - earlier[-1]) % stride == 0:
                self.run.progress.warning(
                    f"missed step {some(gap, 8)}: the run saves every {stride} steps, but no such checkpoint was "
                    "seen, and there is no output. Training may have deleted it while nothing was watching"
                )

    def report_leftovers(self) -> None:
        for step, problem, _ in self.unreadable.values():
            self.run.progress.warning(f"{step.name} is unfinished or damaged, and was not converted: {problem}")
        left = [arrival.step for arrival in (self.current, *self.arrivals.waiting()) if arrival]
        if lost := [step.name for step in left if not self.arrivals.exists(step)]:
            self.run.progress.warning(f"missed {some(lost, 8)}: already deleted by training when watch was stopped")
        if self.arrivals.problem and not (self.reports or self.unreadable or left):
            self.run.progress.warning(f"no step was saved while watching: {self.arrivals.problem}")
