"""Running one command as a process: signals, exit status, and settings that only a whole process may change."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import click

from fsdp_convert.cli.display import Display, echo
from fsdp_convert.distributed.group import FirstRankLost
from fsdp_convert.distributed.interrupt import INTERRUPT
from fsdp_convert.distributed.launch import under_torchrun
from fsdp_convert.errors import ConversionError, UsageError
from fsdp_convert.messages import cause

LINGER_SECONDS = 3  # torchrun ends all ranks when one fails, and the first needs time to print why
_NOTHING_PUBLISHED = "No unfinished output was published."
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _tune() -> None:
    # Importing torch and transformers makes millions of objects that all live on, so collecting is wasted time.
    gc.set_threshold(2_000_000, 50, 100)
    # glibc would hand each read buffer back to the kernel, and then fault it in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 2)  # otherwise each reading thread keeps its own freed buffers


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def start(commands: click.Command, entry_point: Callable[[], None]) -> None:
    """Run the command line. `entry_point` is the function that the installed script and `__main__.py` call."""
    statuses: list[int] = []
    atexit.register(_skip_teardown, entry_point, statuses)  # the libraries register theirs later, so those run first
    try:
        _parse_and_run(commands)
    except SystemExit as ending:
        statuses.append(int(ending.code or 0))
        raise


def _skip_teardown(entry_point: Callable[[], None], statuses: list[int]) -> None:
    """End the process before the interpreter frees torch's and transformers' objects, which takes seconds.

    A program that ran the command within itself, as through runpy, ends in its own way.
    """
    if statuses and getattr(sys.modules["__main__"], entry_point.__name__, None) is entry_point:
        _flush()
        os._exit(statuses[0])


def _parse_and_run(commands: click.Command) -> None:
    """Parse the arguments and run the command. Every rank meets a mistake in them, and only the first says so."""
    try:
        commands(prog_name="fsdp-convert", standalone_mode=False)
    except click.ClickException as error:
        if is_first_rank():
            error.show(text := io.StringIO())
            echo(text.getvalue().rstrip(), err=True)
        _exit(error.exit_code)
    except click.Abort:
        _exit(1)


def run(action: Callable[[], object], display: Display) -> NoReturn:
    """Run a command's work, and exit. The first rank reports a failure, and others only if it cannot.

    SIGTERM raises `Terminated` in `action`. A command that catches it and returns ends as if it had finished.
    """
    _tune()
    if display.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if under_torchrun() and not display.verbose:
        # When a node is lost, every rank would log a C++ stack for each request to the store there.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    status = 1
    signals = (signal.SIGTERM, signal.SIGINT) if under_torchrun() else (signal.SIGTERM,)
    with INTERRUPT.on(signals), display.showing_logs():
        try:
            action()
            INTERRUPT.disarm()
            status = int(display.failed)
        except UsageError as error:
            raise click.UsageError(str(error)) from error
        except (Exception, KeyboardInterrupt) as error:
            INTERRUPT.disarm()
            display.clear()
            if display.verbose:
                echo(traceback.format_exc().rstrip(), err=True)
            if is_first_rank() or isinstance(error, FirstRankLost):
                display.error(_message(error))
        finally:
            display.clear()
    _exit(status)


def _exit(status: int) -> NoReturn:
    if under_torchrun():
        _flush()
        if status and not is_first_rank():
            time.sleep(LINGER_SECONDS)
        os._exit(status)  # gloo's threads may be waiting on a rank that is gone
    sys.exit(status)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()


def _message(error: BaseException) -> str:
    if isinstance(error, ConversionError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {_NOTHING_PUBLISHED}"
    return f"Unexpected {cause(error)}. {_NOTHING_PUBLISHED} Run again with --verbose, and report it as a bug."
