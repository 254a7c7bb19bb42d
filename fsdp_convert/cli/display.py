"""What reaches the terminal: results on stdout; progress, warnings and errors on stderr."""

import json
import logging
import os
import posixpath
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click

from fsdp_convert.cli.summary import step_summary, summary, wrapped
from fsdp_convert.errors import MissingOption
from fsdp_convert.messages import size_text
from fsdp_convert.reports import BaseReport, InspectReport, Progress, Report

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal to draw on
# Control codes, marks that reverse the direction of text, and the surrogates that stand for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _printable(text: str, stream: Any) -> str:
    """Spell out what a terminal would obey or the stream cannot encode, since names come from untrusted files."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return _UNPRINTABLE.sub(_escape, text).encode(encoding, "backslashreplace").decode(encoding)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else repr(match[0])[1:-1]


def echo(text: str, *, err: bool) -> OSError | None:
    """Print a line. A stream that fails is silenced and its error returned, so that the work goes on."""
    stream = sys.stderr if err else sys.stdout
    try:
        click.echo(_printable(text, stream), err=err)
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())  # or Python's last flush would fail too
        return error
    return None


def _byte_columns() -> tuple[Any, ...]:
    from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

    return BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()


class _LogHandler(logging.Handler):
    def __init__(self, display: "Display") -> None:
        super().__init__(logging.WARNING)
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display.warning(record.getMessage())


class Display(Progress):
    """Shows one command's stages and reports."""

    def __init__(self, *, as_json: bool, quiet: bool, verbose: bool, tensors: bool = False) -> None:
        self.as_json, self.quiet, self.verbose, self.tensors = as_json, quiet, verbose, tensors
        self.is_brief = False  # one line for each output, and no note twice
        self._shown: set[str] = set()
        self._failures: set[str] = set()  # the name of the output that each error was about, or ""
        self._bar: Any = None
        self._began = self._started = self._logged = time.monotonic()

    @property
    def failed(self) -> bool:
        """Whether an error has been shown, other than for an output that `watch` then wrote after all."""
        return bool(self._failures)

    @contextmanager
    def showing_logs(self) -> Iterator[None]:
        """Show the package's logged warnings, which are those that cannot wait for a report."""
        logger, handler = logging.getLogger("fsdp_convert"), _LogHandler(self)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)

    def stage(self, text: str) -> None:
        self.clear()
        self._started = self._logged = time.monotonic()
        if self.verbose:
            echo(f"{self._started - self._began:6.1f} s  {text}", err=True)
        if sys.stderr and sys.stderr.isatty() and not self.quiet:
            from rich import progress
            from rich.console import Console

            columns = (progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False))
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(_printable(" ".join(text.split()), sys.stderr), total=None)
            self._bar.start()

    def progress(self, done: int, total: int) -> None:
        if bar := self._bar:
            if bar.tasks[0].total is None:  # a stage shows a spinner until it counts bytes
                bar.columns += _byte_columns()
            bar.update(bar.task_ids[0], completed=done, total=total)
        elif done and not self.quiet and (now := time.monotonic()) - self._logged > _LOG_SECONDS:
            self._logged, rate = now, done / (now - self._started)
            echo(
                f"{size_text(done)} of {size_text(total)}, {size_text(rate)}/s, {(total - done) / rate:.0f} s left",
                err=True,
            )

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def warning(self, text: str) -> None:
        self._say(f"warning: {text}")

    def error(self, text: str, output: str = "") -> None:
        self.clear()
        self._failures.add(output)
        self._say(f"error: {text}")

    def ask(self, missing: MissingOption, kind: "click.ParamType[Any]") -> Any:
        """The user's answer. If they give none, the error stands."""
        self.clear()
        self._say(missing.problem)
        try:
            return click.prompt(_printable(missing.question, sys.stderr), type=kind, err=True)
        except click.Abort:
            echo("", err=True)
            raise missing from None

    def finished(self, report: BaseReport) -> None:
        self.clear()
        brief = self._without_repeats(report) if self.is_brief and isinstance(report, Report) else None
        for note in getattr(brief or report, "notes", ()):
            if note.kind == "warning":
                self.warning(note.text)
        if self.as_json:
            omits_tensors = isinstance(report, InspectReport) and not self.tensors
            self._print(json.dumps(report.to_dict() | ({"tensors": {}} if omits_tensors else {})))
        elif not self.quiet and (text := step_summary(brief) if brief else summary(report, self.tensors)):
            self._print(text)
        output = posixpath.basename(getattr(report, "output", ""))
        if report.failure and self.as_json and isinstance(report, InspectReport):
            self._failures.add(output)  # the problem is the answer that was asked for, and the object holds it
        elif report.failure:
            self.error(report.failure, output)
        elif output:
            self._failures.discard(output)

    def _without_repeats(self, report: Report) -> Report:
        """A note that differs from an earlier one only in its step's name is a repeat."""
        step = report.source.name if report.source else ""
        notes = {note.text.replace(step, ""): note for note in report.notes}
        new = [note for text, note in notes.items() if text not in self._shown]
        self._shown.update(notes)
        return replace(report, notes=new)

    def _say(self, text: str) -> None:
        printable = _printable(text, sys.stderr).replace("\n", "\n  ")
        echo(wrapped(printable, sys.stderr, indent=2), err=True)

    def _print(self, text: str) -> None:
        """A reader that closes the pipe, as `head` does, has seen enough. Any other failure loses the report."""
        if (error := echo(text, err=False)) and not isinstance(error, BrokenPipeError):
            self.error(f"The report cannot be written to stdout: {error.strerror}. Redirect it elsewhere.")
