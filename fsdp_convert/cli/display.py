"""What reaches the terminal: results on stdout; progress, warnings and errors on stderr."""

import json
import re
import sys
import time
from typing import Any

import click

from fsdp_convert.cli.summary import summary
from fsdp_convert.messages import size_text
from fsdp_convert.reports import InspectReport, Progress, PushReport, Report, VerifyReport

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal to draw on
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _echo(text: str, *, err: bool) -> None:
    """Names come from untrusted files, so they must not reach the terminal as control codes."""
    click.echo(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text), err=err)


class Display(Progress):
    def __init__(self, *, as_json: bool, quiet: bool, verbose: bool, tensors: bool = False) -> None:
        self.as_json, self.quiet, self.verbose, self.tensors = as_json, quiet, verbose, tensors
        self.failed = False
        self._bar: Any = None
        self._began = self._started = self._logged = time.monotonic()

    def stage(self, text: str) -> None:
        self.clear()
        self._started = self._logged = time.monotonic()
        if self.verbose:
            _echo(f"{self._started - self._began:6.1f} s  {text}", err=True)
        if sys.stderr.isatty() and not self.quiet:
            from rich import progress
            from rich.console import Console

            columns: list[Any] = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)]
            if text.startswith("writing"):
                columns += [
                    progress.BarColumn(),
                    progress.DownloadColumn(),
                    progress.TransferSpeedColumn(),
                    progress.TimeRemainingColumn(),
                ]
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(text, total=None)
            self._bar.start()

    def progress(self, done: int, total: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif done and not self.quiet and (now := time.monotonic()) - self._logged > _LOG_SECONDS:
            self._logged, rate = now, done / (now - self._started)
            _echo(
                f"{size_text(done)} of {size_text(total)}, {size_text(rate)}/s, {(total - done) / rate:.0f} s left",
                err=True,
            )

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def error(self, text: str) -> None:
        self.clear()
        self.failed = True
        _echo(f"error: {text}".replace("\n", "\n  "), err=True)

    def finished(self, report: Report | VerifyReport | InspectReport | PushReport) -> None:
        self.clear()
        for note in getattr(report, "notes", ()):
            if note.kind == "warning":
                _echo(f"warning: {note.text}", err=True)
        has_failed = isinstance(report, Report) and report.status == "failed"
        if self.as_json:
            fields = report.to_dict()
            click.echo(json.dumps(fields | ({"tensors": {}} if "tensors" in fields and not self.tensors else {})))
        elif not self.quiet and not has_failed:
            _echo(summary(report, self.tensors), err=False)
        if isinstance(report, Report) and report.error:
            self.error(f"{report.output} was not written: {report.error}")
        elif isinstance(report, InspectReport) and report.problem:
            self.error(report.problem)
