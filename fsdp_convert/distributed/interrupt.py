"""Turning a request to stop into one exception, and keeping it from cutting publishing or a clean-up short."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

_RETRY_SECONDS = 0.01


class Terminated(KeyboardInterrupt):
    """A SIGTERM. Unlike Ctrl-C it usually comes from a scheduler, which may start the job again."""


def interruption(number: int, *reason: str) -> KeyboardInterrupt:
    """The exception that stands for a signal."""
    return (Terminated if number == signal.SIGTERM else KeyboardInterrupt)(*reason)


def uninterrupted(action: Callable[[], object]) -> None:
    """Call `action`, and raise an interrupt that arrives meanwhile only once it has returned.

    Python runs signal handlers in the main thread alone, so another thread is safe whichever handlers are installed.
    """
    outcome: Future[object] = Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        threading.Thread(target=call).start()
        outcome.result()
    finally:
        outcome.cancel()  # which succeeds only if the action has not begun
        while not outcome.done():
            with suppress(KeyboardInterrupt):
                wait([outcome])


class _Interrupt:
    """The signal handler. Only the command line installs it: a program that imports the package keeps its own."""

    def __init__(self) -> None:
        self._is_armed = False
        self._is_wanted = False  # a signal that was lost may be raised again
        self._pending: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_armed:
            self._is_armed = False
            self._pending = self._pending or interruption(number)
            raise self._pending

    def _raise_again(
        self, report: Callable[["sys.UnraisableHookArgs"], object], lost: "sys.UnraisableHookArgs"
    ) -> None:
        """Python discards an exception that is raised in a finaliser, and a signal can arrive while one runs."""
        if self._pending is None or lost.exc_value is not self._pending:
            report(lost)
            return
        threading.Timer(_RETRY_SECONDS, self._fire_again, [self._pending]).start()

    def _fire_again(self, error: BaseException) -> None:
        self._is_armed = self._is_wanted
        self.fire(error)

    @contextmanager
    def on(self, numbers: Iterable[int]) -> Iterator[None]:
        """Handle these signals within the block."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self) for number in numbers if is_main}
        self._is_armed, self._is_wanted, self._pending = is_main, is_main, None
        report, sys.unraisablehook = sys.unraisablehook, partial(self._raise_again, sys.unraisablehook)
        try:
            yield
        finally:
            self.disarm()
            sys.unraisablehook = report
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def disarm(self) -> None:
        """Ignore the signals from now on."""
        self._is_armed = self._is_wanted = False

    def fire(self, error: BaseException) -> None:
        """From any thread, raise `error` in the main one, whatever it is doing."""
        if self._is_armed and (main := threading.main_thread().ident):
            self._pending = error
            signal.pthread_kill(main, signal.SIGTERM)


INTERRUPT = _Interrupt()
