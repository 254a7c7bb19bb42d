"""`watch --exec`: running the user's command for each output, in the background, one at a time and in order."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from fsdp_convert.distributed.launch import without_rank_variables
from fsdp_convert.errors import UsageError
from fsdp_convert.formats.contents import digest_of
from fsdp_convert.messages import cause
from fsdp_convert.publish.protection import WORK_SUFFIX
from fsdp_convert.publish.record import RECORD
from fsdp_convert.publish.staging import NOT_EMPTY, put_file
from fsdp_convert.reports import Progress, Report
from fsdp_convert.storage.store import Place

_PLACEHOLDER = re.compile(r"\{(output|step)\}")
_DONE_FOLDER = f".exec{WORK_SUFFIX}"  # beside the outputs, with a done marker for each command that has succeeded
_STDERR = 2


@dataclass(frozen=True)
class _Started:
    report: Report  # the output's, with its command
    done_marker: Place
    status: Future[int]


class Commands:
    """The commands that are running or waiting, by the name of their step. With no words, none is ever run."""

    def __init__(self, words: list[str], progress: Progress) -> None:
        if words and not _PLACEHOLDER.search(words[0]) and not shutil.which(words[0]):
            raise UsageError(
                f"--exec starts with {words[0]}, which is not a program that can be run. No shell reads the command, "
                "so set variables with `env NAME=VALUE`, and put anything more in a script."
            )
        self._words, self._progress = words, progress
        self._runner = ThreadPoolExecutor(1)  # evaluations that ran side by side would compete for a GPU
        self.pending: dict[str, _Started] = {}

    def start(self, name: str, step: int | None, report: Report, output: Place) -> None:
        """An output that an earlier `watch` wrote gets the command only if that has not yet succeeded for it."""
        if not self._words:
            return
        values = {"output": report.output, "step": name if step is None else str(step)}
        words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._words]
        digest = digest_of([repr(self._words), (output / RECORD).read()])
        done_marker = output.parent / _DONE_FOLDER / f"{output.name}.{digest[:16]}"
        if report.status == "written" or not done_marker.is_file():
            self.pending[name] = _Started(replace(report, command=words), done_marker, self._runner.submit(_run, words))

    def failures(self) -> Iterator[tuple[str, Report]]:
        """Forget the commands that have ended, and give the step's name and a report for each that did not succeed."""
        for name, started in list(self.pending.items()):
            if not started.status.done():
                continue
            del self.pending[name]
            if problem := _problem(started.status):
                error = f"{shlex.join(started.report.command)} {problem}. The same watch command runs it again."
                yield name, replace(started.report, status="failed", error=error)
            else:
                self._mark_done(started.done_marker)

    def _mark_done(self, done_marker: Place) -> None:
        try:
            if not done_marker.snapshot().is_file():
                put_file(done_marker, NOT_EMPTY)
        except Exception as error:  # each of fsspec's file systems has errors of its own
            self._progress.warning(f"{done_marker} cannot be written ({cause(error)}), so a restart repeats --exec")

    def close(self) -> None:
        """Wait for the command that is running, and start no other."""
        if self.pending:
            self._progress.stage("waiting for the command of --exec to end")
        self._runner.shutdown(cancel_futures=True)


def _run(words: list[str]) -> int:
    """What it prints goes to stderr, since stdout is for reports."""
    return subprocess.call(words, stdin=subprocess.DEVNULL, stdout=_STDERR, env=without_rank_variables(os.environ))


def _problem(status: Future[int]) -> str | None:
    if status.cancelled():
        return "was not run, since watch was stopped"
    if error := status.exception():
        return f"could not be started ({cause(error)})"
    if (code := status.result()) < 0:
        return f"was ended by signal {-code}"
    return f"exited with status {code}" if code else None
