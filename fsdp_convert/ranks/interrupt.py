"""Turning a request to stop into one exception, so that a second request cannot cut the clean-up short."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    """A SIGTERM. Unlike Ctrl-C it usually comes from a scheduler, which may start the job again."""


def interruption(number: int, *reason: str) -> KeyboardInterrupt:
    """The exception that stands for a signal."""
    return (Terminated if number == signal.SIGTERM else KeyboardInterrupt)(*reason)


class _Interrupt:
    """The signal handler. Only the command line installs it: a program that imports the package keeps its own."""

    def __init__(self) -> None:
        self._is_armed = False
        self._pending: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_armed:
            self.disarm()
            raise self._pending or interruption(number)

    @contextmanager
    def on(self, numbers: Iterable[int]) -> Iterator[None]:
        """Handle these signals within the block."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self) for number in numbers if is_main}
        self._is_armed, self._pending = is_main, None
        try:
            yield
        finally:
            self.disarm()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def disarm(self) -> None:
        """Ignore the signals from now on."""
        self._is_armed = False

    def fire(self, error: BaseException) -> None:
        """From any thread, raise `error` in the main one, whatever it is doing."""
        if self._is_armed and (main := threading.main_thread().ident):
            self._pending = error
            signal.pthread_kill(main, signal.SIGTERM)


INTERRUPT = _Interrupt()
