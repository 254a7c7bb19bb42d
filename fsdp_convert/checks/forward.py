"""The checks that run the written files on a short input: alone, on a prompt, and beside the checkpoint's model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from fsdp_convert import thresholds
from fsdp_convert.checks.output import config_changes
from fsdp_convert.checks.running import Runner, assigning_blame
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.example_input import CannotRun, ExampleInput
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check, Fidelity
from fsdp_convert.skeleton.skeleton import Skeleton

_PADDING = 3  # tokens
_ROWS = 32  # of logits that are compared at once, since a long text's are hundreds of megabytes


@dataclass(frozen=True)
class _Result:
    loss: float | None  # on the text, for a language model
    chance: float  # the loss of a uniform guess
    output: torch.Tensor  # the start of it


def check_forward(
    spec: ModelSpec, example: ExampleInput, expected: Skeleton, pad: int | None, runner: Runner
) -> list[Check]:
    """Run the output, and any part of it that the main input does not reach. `pad` is its tokenizer's padding id."""
    architecture = spec.architecture
    result = runner.run(spec, partial(_run, example))
    detail = "forward pass"
    if result.loss is not None:
        detail += f", loss {result.loss:.2f} on {example.text_tokens} tokens of text"
        if result.loss > thresholds.HIGH_LOSS * result.chance:  # no warning, since training can make a model forget
            expected.notes.add(
                "note",
                "high-loss",
                f"the loss on a short text is {result.loss:.1f}, far worse than chance ({result.chance:.1f}). "
                "Unless the model was trained on another kind of text (see --text), check --base and the tokenizer",
            )
    if architecture.task_type == "SEQ_CLS" and _takes_padding(spec, example, result.output, pad, runner):
        detail += ", also on a padded batch"
    checks = [Check("forward", "passed", detail)]
    if images := architecture.image_inputs():
        checks += runner.check("vision", partial(_check_vision, spec, images))
    return checks


def _run(example: ExampleInput, model: torch.nn.Module, device: torch.device) -> _Result:
    logits = example.run(model, device)
    _require_numbers(logits, "The converted model")
    return _Result(example.loss(logits), math.log(logits.shape[-1]), logits[0].flatten()[:1024].clone())


def _require_numbers(values: torch.Tensor, what: str) -> None:
    if values.isnan().any() or values.isposinf().any():
        raise VerificationError(
            f"{what} gives NaN or infinity in float32, though its weights are finite. Training had probably "
            "diverged: convert an earlier step, or pass --verify tensors to write it anyway."
        )


def _takes_padding(
    spec: ModelSpec, example: ExampleInput, alone: torch.Tensor, pad: int | None, runner: Runner
) -> bool:
    """Whether a classifier gives a text the same result in a padded batch. Warns if its pad_token_id is the cause."""
    own = getattr(spec.architecture.text_settings, "pad_token_id", None)
    if own is None or (ids := example.inputs.get("input_ids")) is None:
        return False
    padded = torch.nn.functional.pad(ids, (0, _PADDING), value=own if pad is None else pad).repeat(2, 1)
    mask = (torch.arange(padded.shape[1]) < ids.shape[1]).long().repeat(2, 1)
    batch = replace(example, inputs=example.inputs | {"input_ids": padded, "attention_mask": mask})
    try:
        result = runner.run(spec, partial(_run, batch))
    except CannotRun:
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


def _check_vision(spec: ModelSpec, images: list[ExampleInput], runner: Runner) -> list[Check]:
    runner.run(spec, partial(_run_vision, images))
    return [Check("vision", "passed", "vision tower")]


def _run_vision(images: list[ExampleInput], model: torch.nn.Module, device: torch.device) -> None:
    """Run the first of the inputs that the tower accepts. If none fits, raise the first one's error."""
    failures = []
    for image in images:
        try:
            with assigning_blame():
                outputs = image.outputs(model, device)
        except CannotRun as error:
            failures.append(error)
            continue
        for values in outputs:
            _require_numbers(values, "The converted vision tower")
        return
    raise failures[0]


def check_prompt(spec: ModelSpec, prompt: str, tokenizer_folder: str, runner: Runner) -> list[Check]:
    architecture = spec.architecture
    if architecture.task_type not in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
        return [Check("prompt", "not applicable", f"{architecture.class_name} does not continue a text")]
    from fsdp_convert.libraries.transformers.tokenizer import continue_text

    text = runner.run(spec, partial(continue_text, prompt, tokenizer_folder, architecture.trust_remote_code))
    return [Check("prompt", "passed", text)]


def check_logits(
    written: ModelSpec, unrounded: ModelSpec | None, trained: ModelSpec, example: ExampleInput, runner: Runner
) -> tuple[Check, Fidelity]:
    """The figures are those of the written files.

    Where rounding blurs them, `unrounded` shows whether the config is right: it has that config and the exact weights.
    """
    expected = runner.run(trained, example.run)
    found = runner.run(written, example.run)
    distance, is_close = _distance(expected, found)
    predicts_tokens = trained.architecture.generates and found.shape == expected.shape
    fidelity = _agreement(expected, found) if predicts_tokens else Fidelity()
    del found
    if not is_close and unrounded:
        _, is_close = _distance(expected, runner.run(unrounded, example.run))
    if not is_close:
        changes = config_changes(written, trained)
        raise VerificationError(
            f"The output's logits differ from the checkpoint's by up to {distance:.2g}, though its tensors match, "
            f"so its config is not the one that was trained with{f' ({some(changes)})' * bool(changes)}. "
            "Keep the checkpoint, and convert it again."
        )
    how = ", by rounding" if unrounded else ""
    detail = f"logits within {distance:.2g} of the checkpoint's{how}"
    if predicts_tokens:
        tokens = counted(math.prod(expected.shape[:-1]), "token")
        detail += f" (KL {fidelity.kl:.2g}, top-1 agreement {fidelity.top1:.1%} on {tokens})"
    return Check("logits", "passed", detail), fidelity


def _in_rows(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(first.reshape(-1, first.shape[-1]).split(_ROWS), second.reshape(-1, second.shape[-1]).split(_ROWS))


def _agreement(expected: torch.Tensor, found: torch.Tensor) -> Fidelity:
    """In float64, since a good merge's divergence is below what float32 resolves."""
    divergence, agreeing, count = 0.0, 0, math.prod(expected.shape[:-1])
    for pair in _in_rows(expected, found):
        wanted, given = (logits.double().log_softmax(-1) for logits in pair)
        divergence += float((wanted.exp() * (wanted - given)).nansum())  # NaN where both rule a token out
        agreeing += int((wanted.argmax(-1) == given.argmax(-1)).sum())
    return Fidelity(kl=max(0.0, divergence / count), top1=agreeing / count)


def _distance(first: torch.Tensor, second: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether the order of float32 sums can explain it."""
    if first.shape != second.shape:
        return float("inf"), False
    largest = []
    for pair in _in_rows(first, second):
        ours, theirs = (values.masked_fill(values < -1e30, 0.0) for values in pair)
        largest.append(torch.stack([(ours - theirs).abs().max(), ours.abs().max()]))
    distance, scale = torch.stack(largest).amax(0).tolist()
    return distance, distance <= 1e-3 * max(0.1, scale)
