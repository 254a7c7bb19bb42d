"""Start processes in milliseconds, by forking a server that has already imported torch and transformers.

pytest's own process is not forked, because by then it may hold threads, mocks and a CUDA context.
"""

import multiprocessing
import multiprocessing.forkserver
import os
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

REPOSITORY = Path(__file__).parents[2]

# Taken on import, so that the server does not inherit the patched variables of whichever test needs it first.
SERVER_ENVIRONMENT = dict(os.environ)

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.training.warm_imports"])


def fork(function: Callable, *args, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> BaseProcess:
    """Start `function(*args)`, which must be picklable, in the caller's folder and environment plus `env`."""
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY), SERVER_ENVIRONMENT.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, SERVER_ENVIRONMENT | {"PYTHONPATH": search_path}, clear=True):
        multiprocessing.forkserver.ensure_running()
    process = _CONTEXT.Process(target=_enter, args=(function, args, {**os.environ, **(env or {})}, cwd or Path.cwd()))
    process.start()
    return process


def redirect_output(stdout: Path, stderr: Path) -> None:
    """Send this process's output to files, by descriptor, so that what C++ prints is caught too."""
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)


def _enter(function: Callable, args: tuple, env: dict[str, str], cwd: Path) -> None:
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    function(*args)
