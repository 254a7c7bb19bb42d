"""Run the command line as a user would."""

import contextlib
import dataclasses
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from tests.training.forking import SERVER_ENVIRONMENT, fork, redirect_output

# Libraries read these when they are imported, which in a forked process has already happened.
_READ_ON_IMPORT = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "FSSPEC_", "OMP_", "PYTHON")


@dataclasses.dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def succeeded(self) -> "Result":
        assert self.status == 0, f"exit {self.status}\n{self.stderr}"
        return self

    def refused(self, *phrases: str, status: int = 1) -> "Result":
        """It ended with a message that holds each phrase, wherever the lines were wrapped, and no traceback."""
        assert self.status == status, f"exit {self.status}, not {status}\n{self.stderr}"
        assert "Traceback" not in self.stderr, self.stderr
        for phrase in phrases:
            assert phrase in " ".join(self.stderr.split()), f"no {phrase!r} in:\n{self.stderr}"
        return self

    def json_lines(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines()]


class CommandLine:
    """`python -m fsdp_convert` in the folder `cwd`. Words may be paths or numbers."""

    def __init__(self, cwd: Path):
        self.cwd = cwd

    def __call__(
        self,
        *words: object,
        env: Mapping[str, str] | None = None,
        before: Callable[[], None] | None = None,
        timeout: float = 120,
    ) -> Result:
        """Run in a forked process, or in a new interpreter where a changed variable needs one.

        `before` is a picklable function that the process calls first, to set a limit or inject a fault.
        """
        variables = {**os.environ, **(env or {})}
        if _read_on_import(variables) != _read_on_import(SERVER_ENVIRONMENT):
            assert before is None, "`before` needs a forked process, and these variables need a new interpreter"
            return self.fresh(*words, env=env, timeout=timeout)
        with tempfile.TemporaryDirectory(prefix="command-") as scratch:
            stdout, stderr = Path(scratch, "stdout"), Path(scratch, "stderr")
            process = fork(_run_forked, _text(words), stdout, stderr, before, env=env, cwd=self.cwd)
            try:
                process.join(timeout)
                status = process.exitcode
            finally:
                process.kill()
                process.join()
            assert status is not None, f"no answer in {timeout} s\n{stderr.read_text()}"
            return Result(status, stdout.read_text(), stderr.read_text())

    def inline(self, *words: object) -> Result:
        """Run in this process, where `monkeypatch` and a debugger reach. An unexpected exception propagates."""
        stdout, stderr, status, previous = io.StringIO(), io.StringIO(), 0, Path.cwd()
        os.chdir(self.cwd)
        try:
            with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
                _run_module(_text(words))
        except SystemExit as stop:
            status = int(stop.code or 0)
        finally:
            os.chdir(previous)
        return Result(status, stdout.getvalue(), stderr.getvalue())

    def fresh(self, *words: object, env: Mapping[str, str] | None = None, timeout: float = 120) -> Result:
        """Run in a new interpreter, which costs seconds of imports."""
        return self._python(["-m", "fsdp_convert", *_text(words)], env, timeout)

    def torchrun(
        self, world_size: int, *words: object, env: Mapping[str, str] | None = None, timeout: float = 180
    ) -> Result:
        """Run under the real launcher, on loopback. Every rank pays for its imports."""
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launch += [f"--nproc-per-node={world_size}", "-m", "fsdp_convert"]
        return self._python([*launch, *_text(words)], env, timeout)

    def _python(self, words: list[str], env: Mapping[str, str] | None, timeout: float) -> Result:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        variables = {**os.environ, **(env or {})}
        with subprocess.Popen([sys.executable, *words], cwd=self.cwd, env=variables, text=True, **pipes) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            finally:
                process.terminate()  # Not kill: torchrun must live long enough to end its ranks.
        return Result(process.returncode, stdout, stderr)


def _read_on_import(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith(_READ_ON_IMPORT)}


def _text(words: Sequence[object]) -> list[str]:
    return [str(word) for word in words]


def _run_forked(words: list[str], stdout: Path, stderr: Path, before: Callable[[], None] | None) -> None:
    redirect_output(stdout, stderr)
    if before:
        before()
    _run_module(words)


def _run_module(words: list[str]) -> None:
    with mock.patch.object(sys, "argv", ["fsdp-convert", *words]):
        runpy.run_module("fsdp_convert", run_name="__main__", alter_sys=True)
