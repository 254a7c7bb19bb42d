"""Faults at a chosen moment, and a view of what a folder then holds."""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from tests.training.forking import fork

# A disk's state changes only in these calls, so the moments before them are all the moments there are.
_CALLS = ("mkdir", "open", "pwrite", "fsync", "rename", "unlink", "rmdir")


def snapshot(folder: Path) -> dict[str, bytes]:
    """Each file's bytes, less those in a work folder."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if ".fsdp-convert/" not in name}


@contextlib.contextmanager
def at_each_moment(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` with 0, 1, 2... before each call that can change a disk."""
    moments = itertools.count()

    def watched(call: Callable) -> Callable:
        def wrapper(*args, **kwargs):
            react(next(moments))
            return call(*args, **kwargs)

        return wrapper

    with contextlib.ExitStack() as stack:
        for name in _CALLS:
            stack.enter_context(mock.patch.object(os, name, watched(getattr(os, name))))
        yield


def count_moments(action: Callable[[], object]) -> int:
    seen: list[int] = []
    with at_each_moment(seen.append):
        action()
    return len(seen)


def signalled_at(moment: int, action: Callable[[], object], number: int = signal.SIGKILL) -> bool:
    """Run `action` in a child that gets a signal at that moment, and say whether it was cut short."""
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with at_each_moment(lambda now: os.kill(os.getpid(), number) if now == moment else None):
                action()
            status = 0
        except KeyboardInterrupt:
            status = signal.SIGINT
        finally:
            os._exit(status)
    status = abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert status in (0, number), f"the child failed by itself, with status {status}"
    return bool(status)


def in_own_process(function: Callable, *args, cwd: Path) -> None:
    """For a test that forks, which pytest's own process may not."""
    process = fork(function, *args, cwd=cwd)
    try:
        process.join(300)
        assert process.exitcode == 0, "the traceback is in the captured stderr"
    finally:
        process.kill()
