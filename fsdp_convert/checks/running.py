"""Where a check runs its model, and what becomes of the check when that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch

from fsdp_convert.checks.streaming import sharing_rows, streamed_model
from fsdp_convert.distributed.group import Group
from fsdp_convert.engine.devices import CPU, run_on_device
from fsdp_convert.errors import ConversionError, VerificationError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.example_input import CannotRun, arose_in_library
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check, Notes

Value = TypeVar("Value")
Trial = Callable[[torch.nn.Module, torch.device], Value]  # it is sent to other ranks, so it must be picklable


@contextmanager
def assigning_blame() -> Iterator[None]:
    """A failure in the model's own code and a lack of memory become `CannotRun`. Any other failure is an error."""
    try:
        yield
    except (ConversionError, CannotRun):
        raise
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or arose_in_library(error):
            raise CannotRun(cause(error)) from error
        raise VerificationError(
            f"A check failed in fsdp-convert's own code ({cause(error)}), so the output is unverified. Please report "
            "this as a bug. --verify tensors converts without running the model."
        ) from error


@dataclass(frozen=True)
class Runner:
    group: Group
    device: str
    notes: Notes

    def run(self, spec: ModelSpec, trial: Trial[Value]) -> Value:
        """What `trial` makes of the streamed model. Ranks share the reading. Raises `CannotRun` if it cannot run."""
        if self.group.size > 1 and self.device != "cuda":
            with suppress(ConversionError):  # the first rank then finds out alone what is wrong
                results: list[Value] = self.group.run(_run_share, spec, trial)
                return results[0]
        with assigning_blame():
            return run_on_device(
                lambda device: trial(streamed_model(spec, device), device), self.device, self.group, self.notes
            )

    def check(self, name: str, check: Callable[["Runner"], list[Check]]) -> list[Check]:
        """The results of a check that runs a model. A refusal counts only if the CPU of one rank repeats it."""
        try:
            if self.group.size > 1 or self.device == "cuda":
                with suppress(VerificationError):
                    return check(self)
            return check(Runner(Group(), "cpu", self.notes))
        except CannotRun as error:
            return [Check(name, "not run", f"the model cannot run here ({error})")]


def _run_share(group: Group, spec: ModelSpec, trial: Trial[Value]) -> Value:
    """On the CPU, since a short input is bound by reading the weights."""
    with sharing_rows(group):
        return run_on_device(lambda _: trial(streamed_model(spec, CPU), CPU), "cpu", group, Notes())
