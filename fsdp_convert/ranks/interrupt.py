"""Turning a request to stop into one `KeyboardInterrupt`, so that a second request cannot cut the clean-up short."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Interrupt:
    """Only the command line installs it: a program that imports the package keeps its own handlers."""

    def __init__(self) -> None:
        self._is_armed = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_armed:
            self.disarm()
            raise KeyboardInterrupt

    @contextmanager
    def on(self, numbers: Iterable[int]) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self) for number in numbers if is_main}
        self._is_armed = is_main
        try:
            yield
        finally:
            self.disarm()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def disarm(self) -> None:
        self._is_armed = False

    def fire(self) -> None:
        """From any thread, interrupt whatever the main one is doing."""
        if self._is_armed and (main := threading.main_thread().ident):
            signal.pthread_kill(main, signal.SIGTERM)


INTERRUPT = _Interrupt()
