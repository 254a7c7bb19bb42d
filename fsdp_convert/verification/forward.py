"""The `forward` level: the written files run a short input. It is a smoke test, not a proof."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from fsdp_convert.errors import ConversionError, VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.probe import Probe
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check, Notes
from fsdp_convert.verification.streaming import streamed_model

Value = TypeVar("Value")


def attempt(action: Callable[[], Value]) -> Value | str:
    """A model that cannot run here is no fault of the conversion, so the reason is returned, not raised."""
    try:
        return action()
    except ConversionError:
        raise
    except Exception as error:
        return cause(error)


def _require_numbers(values: torch.Tensor, what: str) -> None:
    if values.isnan().any() or values.isposinf().any():
        raise VerificationError(
            f"{what} gives NaN or infinity in float32, though its weights are finite. Training had probably "
            "diverged: convert an earlier step, or pass --verify tensors to write it anyway."
        )


def check_forward(
    assembly: Assembly, probe: Probe, device: torch.device, training_loss: float | None, notes: Notes
) -> list[Check]:
    model = attempt(lambda: streamed_model(assembly, device))
    logits = model if isinstance(model, str) else attempt(lambda: probe.run(model, device))
    if isinstance(model, str) or isinstance(logits, str):
        return [Check("forward", "not run", f"the model cannot run here ({logits})")]
    _require_numbers(logits, "The converted model")
    detail = "forward pass"
    if (loss := probe.loss(logits)) is not None:
        detail += f", loss {loss:.2f} on a fixed text" + (
            f" (training's last was {training_loss:.2f})" if training_loss else ""
        )
        chance = math.log(logits.shape[-1])
        if loss > chance and training_loss and training_loss < chance / 2:
            notes.add(
                "warning",
                f"the loss on a fixed text is {loss:.1f}, worse than chance ({chance:.1f}): "
                "check --base and the tokenizer",
            )
    return [
        Check("forward", "passed", detail),
        *(_check_part(model, part, probes, device) for part, probes in assembly.architecture.extra_probes().items()),
    ]


def _check_part(model: torch.nn.Module, part: str, probes: list[Probe], device: torch.device) -> Check:
    reasons = []
    for probe in probes:
        if not isinstance(result := attempt(partial(probe.outputs, model, device)), str):
            for values in result:
                _require_numbers(values, f"The converted {part} tower")
            return Check(part, "passed", f"{part} tower")
        reasons.append(result)
    return Check(part, "not run", f"the {part} tower takes no plain input ({reasons[0]})")


def continue_prompt(assembly: Assembly, prompt: str, folder: str, device: torch.device) -> Check:
    def run() -> Check:
        model = streamed_model(assembly, device)
        try:
            return Check("prompt", "passed", assembly.architecture.continue_text(model, prompt, folder, device))
        except NotImplementedError as error:
            return Check("prompt", "not run", str(error))

    return Check("prompt", "not run", result) if isinstance(result := attempt(run), str) else result
