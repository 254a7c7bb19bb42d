"""The `forward` level: the written files run a short input. It is a smoke test, not a proof."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves

from fsdp_convert.errors import ConversionError, VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.transformers.blueprint import Model, quietly
from fsdp_convert.libraries.transformers.probe import Probe, image_inputs
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check, Notes
from fsdp_convert.verification.streaming import streamed_model

_NEW_TOKENS = 16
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
    if isinstance(logits, str):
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
        *_check_vision(model, image_inputs(assembly.blueprint.shared()), device),
    ]


def _check_vision(model: Model, forms: list[dict[str, torch.Tensor]], device: torch.device) -> list[Check]:
    reasons = []
    for form in forms:
        with torch.no_grad(), quietly():
            result = attempt(
                partial(model.get_image_features, **{key: value.to(device) for key, value in form.items()})
            )
        if not isinstance(result, str):
            for values in filter(torch.is_tensor, tree_leaves(result)):
                _require_numbers(values, "The converted vision tower")
            return [Check("vision", "passed", "vision tower")]
        reasons.append(result)
    return [Check("vision", "not run", f"the vision tower takes no plain image ({reasons[0]})")] if reasons else []


def _continuation(assembly: Assembly, prompt: str, folder: Path | str, device: torch.device) -> str:
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=assembly.blueprint.trust_remote_code)
    stops = tokenizer.eos_token_id
    with suppress(OSError):  # there may be no generation config
        stops = GenerationConfig.from_pretrained(folder).eos_token_id or stops
    ids, model = tokenizer(prompt, return_tensors="pt").input_ids.to(device), streamed_model(assembly, device)
    greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": stops}
    tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **greedy)[0]
    start = 0 if model.config.is_encoder_decoder else ids.shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))


def continue_prompt(assembly: Assembly, prompt: str, folder: Path | str, device: torch.device) -> Check:
    model, name = assembly.blueprint.shared(), assembly.blueprint.class_name
    if not model.can_generate():
        return Check("prompt", "not run", f"{name} does not generate text")
    if model.main_input_name != "input_ids":
        return Check("prompt", "not run", f"{name} takes {model.main_input_name}, not text")
    with torch.no_grad(), quietly():
        result = attempt(lambda: Check("prompt", "passed", _continuation(assembly, prompt, folder, device)))
    return Check("prompt", "not run", result) if isinstance(result, str) else result
