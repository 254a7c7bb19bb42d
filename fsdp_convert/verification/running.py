"""Where a check runs its model: shared between the ranks, on a GPU, or on the CPU, which alone may refuse."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch

from fsdp_convert.engine.devices import CPU, run_on_device
from fsdp_convert.errors import ConversionError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.messages import cause
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Notes
from fsdp_convert.verification.streaming import sharing_rows, streamed_model

Value = TypeVar("Value")
Trial = Callable[[torch.nn.Module, torch.device], Value]  # it is sent to other ranks, so it must be picklable


def attempt(action: Callable[[], Value]) -> Value | str:
    """A model that cannot run here is no fault of the conversion, so the reason is returned, not raised."""
    try:
        return action()
    except ConversionError:
        raise
    except Exception as error:
        return cause(error)


@dataclass(frozen=True)
class Runner:
    group: Group
    device: str
    notes: Notes

    def run(self, assembly: Assembly, trial: Trial[Value]) -> Value | str:
        """What `trial` makes of the streamed model, or why the model cannot run. Ranks share the reading."""
        if self.group.size > 1 and self.device != "cuda":
            with suppress(ConversionError):  # the first rank then finds out alone what is wrong
                results: list[Value] = self.group.run(_run_share, assembly, trial)
                return results[0]
        return self.on_device(lambda device: trial(streamed_model(assembly, device), device))

    def on_device(self, check: Callable[[torch.device], Value]) -> Value | str:
        return attempt(lambda: run_on_device(check, self.device, self.group, self.notes))


def _run_share(group: Group, assembly: Assembly, trial: Trial[Value]) -> Value:
    """On the CPU, since a short input is bound by reading the weights."""
    with sharing_rows(group):
        return run_on_device(lambda _: trial(streamed_model(assembly, CPU), CPU), "cpu", group, Notes())
