"""A request to stop must arrive, wherever the main thread is."""

import signal
import sys
import time

import pytest

from fsdp_convert.distributed.interrupt import INTERRUPT, Terminated


class _Finalised:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def test_a_signal_that_arrives_in_a_finaliser_is_raised_afterwards():
    with INTERRUPT.on([signal.SIGTERM]), pytest.raises(Terminated):
        _Finalised(lambda: signal.raise_signal(signal.SIGTERM))
        time.sleep(60)


def test_a_second_signal_does_not_cut_the_clean_up_short():
    with INTERRUPT.on([signal.SIGTERM]):
        with pytest.raises(Terminated):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)


def test_other_errors_in_finalisers_are_still_reported(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: reported.append(lost.exc_type))
    with INTERRUPT.on([signal.SIGTERM]):
        _Finalised(lambda: 1 / 0)
    assert reported == [ZeroDivisionError]
