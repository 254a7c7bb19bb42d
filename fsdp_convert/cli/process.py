"""Running one command as a process: signals, exit status, and settings that only a whole process may change."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import click

from fsdp_convert.api import under_torchrun
from fsdp_convert.cli.display import Display
from fsdp_convert.errors import ConversionError, UsageError
from fsdp_convert.wording import cause

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _tune() -> None:
    # Importing torch and transformers makes millions of objects that all live on, so collecting is wasted time.
    gc.set_threshold(2_000_000, 50, 100)
    # glibc would hand each band's buffer back to the kernel, and then fault it in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def run(action: Callable[[], object], display: Display) -> NoReturn:
    """Every rank exits with the same status, and only the first says why."""
    _tune()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 1
    try:
        action()
        status = int(display.failed)
    except UsageError as error:
        if is_first_rank():
            raise click.UsageError(str(error)) from error
        status = 2
    except (Exception, KeyboardInterrupt) as error:
        display.clear()
        if display.verbose:
            traceback.print_exc()
        if is_first_rank():
            display.error(_message(error))
    finally:
        display.clear()
    gc.freeze()  # spares the interpreter a last, slow collection
    if under_torchrun():
        if status and not is_first_rank():
            time.sleep(2)  # torchrun ends all ranks when one exits, and the first must have its say
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # gloo's threads may be waiting on a rank that is gone
    sys.exit(status)


def _message(error: BaseException) -> str:
    if isinstance(error, ConversionError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        reason = " (under torchrun, also when another rank dies)" if under_torchrun() else ""
        return f"Interrupted{reason}. No unfinished output is left."
    return f"Unexpected {cause(error)}. No unfinished output is left. Run again with --verbose, and report it as a bug."
