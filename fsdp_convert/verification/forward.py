"""The `forward` level: the written files run a short input. It is a smoke test, not a proof."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from fsdp_convert.errors import ConversionError, VerificationError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.probe import Probe
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.verification.evidence.base import base_looks_trained, is_related, sample_base
from fsdp_convert.verification.running import Runner, attempt

_PADDING = 3  # tokens


@dataclass(frozen=True)
class _Result:
    loss: float | None  # on the fixed text, for a language model
    chance: float  # the loss of a uniform guess
    output: torch.Tensor  # the start of it


def check_forward(assembly: Assembly, probe: Probe, expected: Skeleton, runner: Runner, pad: int | None) -> list[Check]:
    """Run the output, and any part of it that the main input does not reach. `pad` is its tokenizer's padding id."""
    architecture = assembly.architecture
    if isinstance(result := runner.run(assembly, partial(_run, probe)), str):
        return [Check("forward", "not run", f"the model cannot run here ({result})")]
    detail = "forward pass"
    if result.loss is not None:
        last = expected.checkpoint.records.last_loss()
        detail += f", loss {result.loss:.2f} on a fixed text" + (f" (training's last was {last:.2f})" if last else "")
        if reason := _why_it_should_do_better(result.loss, result.chance, probe, expected, runner):
            how = "worse than" if result.loss > result.chance else "near"
            expected.notes.add(
                "warning",
                "high-loss",
                f"the loss on a fixed text is {result.loss:.1f}, {how} chance ({result.chance:.1f}), though {reason}. "
                "Check --base, the tokenizer and the tensors' names",
            )
    if architecture.task_type == "SEQ_CLS" and _takes_padding(assembly, probe, result.output, pad, runner):
        detail += ", also on a padded batch"
    parts = [_check_part(assembly, part, probes, runner) for part, probes in architecture.extra_probes().items()]
    return [Check("forward", "passed", detail), *parts]


def _run(probe: Probe, model: torch.nn.Module, device: torch.device) -> _Result:
    logits = probe.run(model, device)
    _require_numbers(logits, "The converted model")
    return _Result(probe.loss(logits), math.log(logits.shape[-1]), logits[0].flatten()[:1024].clone())


def _require_numbers(values: torch.Tensor, what: str) -> None:
    if values.isnan().any() or values.isposinf().any():
        raise VerificationError(
            f"{what} gives NaN or infinity in float32, though its weights are finite. Training had probably "
            "diverged: convert an earlier step, or pass --verify tensors to write it anyway."
        )


def _why_it_should_do_better(
    loss: float, chance: float, probe: Probe, expected: Skeleton, runner: Runner
) -> str | None:
    """If the loss is at chance, what shows that the model had learnt. A young from-scratch run is at chance too."""
    if loss > chance and (last := expected.checkpoint.records.last_loss()) and last < chance / 2:
        return f"training's last was {last:.2f}"
    if loss < 0.9 * chance:
        return None
    base, architecture = expected.base, expected.architecture
    with suppress(ConversionError):  # a base that cannot be read shows nothing
        sample = sample_base(expected)
        if not base_looks_trained(sample) or (loss < 1.5 * chance and not is_related(sample)):
            return None
        if not base.is_downloaded:
            return f"{base.name} is a trained model" if loss > chance else None
        weights = with_aliases(expected.from_base.tensors, architecture.declared_ties)
        if all(
            name in weights and weights[name].shape == architecture.shapes[name] for name in architecture.parameters
        ):
            result = runner.run(Assembly(architecture, weights), partial(_run, probe))
            if not isinstance(result, str) and result.loss is not None and result.loss < 0.7 * chance:
                return f"the base's is {result.loss:.1f}"
    return None


def _takes_padding(assembly: Assembly, probe: Probe, alone: torch.Tensor, pad: int | None, runner: Runner) -> bool:
    """Whether a classifier gives a text the same result in a padded batch. Warns if its pad_token_id is the cause."""
    own = getattr(assembly.architecture.text_settings, "pad_token_id", None)
    if own is None or (ids := probe.inputs.get("input_ids")) is None:
        return False
    padded = torch.nn.functional.pad(ids, (0, _PADDING), value=own if pad is None else pad).repeat(2, 1)
    mask = (torch.arange(padded.shape[1]) < ids.shape[1]).long().repeat(2, 1)
    batch = replace(probe, inputs=probe.inputs | {"input_ids": padded, "attention_mask": mask})
    if isinstance(result := runner.run(assembly, partial(_run, batch)), str):
        return False
    is_same = torch.allclose(result.output, alone, rtol=1e-2, atol=1e-3)
    if not is_same and pad not in (None, own):
        runner.notes.add(
            "warning",
            "padding-mismatch",
            f"padding changes the classifier's result: its tokenizer pads with id {pad}, and config.json has "
            f"pad_token_id {own}. Set both to the token that training padded with",
        )
    return is_same


def _check_part(assembly: Assembly, part: str, probes: list[Probe], runner: Runner) -> Check:
    if isinstance(reason := runner.run(assembly, partial(_run_part, part, probes)), str):
        return Check(part, "not run", f"the {part} tower takes no plain input ({reason})")
    return Check(part, "passed", f"{part} tower")


def _run_part(part: str, probes: list[Probe], model: torch.nn.Module, device: torch.device) -> None:
    """Run the first of the inputs that the part accepts. If none fits, raise the first one's error."""
    results = (attempt(partial(probe.outputs, model, device)) for probe in probes)
    outputs = next((result for result in results if not isinstance(result, str)), None)
    for values in probes[0].outputs(model, device) if outputs is None else outputs:
        _require_numbers(values, f"The converted {part} tower")


def continue_prompt(assembly: Assembly, prompt: str, folder: str, runner: Runner) -> Check:
    result = runner.run(assembly, partial(_continue, assembly.architecture, prompt, folder))
    return Check("prompt", "not run", result) if isinstance(result, str) else result


def _continue(
    architecture: Architecture, prompt: str, folder: str, model: torch.nn.Module, device: torch.device
) -> Check:
    try:
        return Check("prompt", "passed", architecture.continue_text(model, prompt, folder, device))
    except NotImplementedError as error:
        if architecture.generates and device.type != "cpu":  # torch reports a missing kernel in this way too
            raise
        return Check("prompt", "not run", str(error))
