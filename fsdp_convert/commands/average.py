"""The `average` verb: the weighted mean of several checkpoints, as an ordinary output."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from fsdp_convert.checkpoint.adapters import is_peft_key
from fsdp_convert.checkpoint.checkpoint import Choice
from fsdp_convert.checks.levels import verify_output
from fsdp_convert.errors import CheckpointError, UsageError
from fsdp_convert.messages import counted, some
from fsdp_convert.options import AverageOptions, StrPath
from fsdp_convert.pipeline import check_push, output_of, produce, pushed, skipped, wanted_skeleton
from fsdp_convert.plan.model import make_plan
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import open_destination
from fsdp_convert.publish.identity import identify
from fsdp_convert.reports import Notes, Report
from fsdp_convert.run import Run, describe
from fsdp_convert.skeleton.average import average_skeletons
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import HALVES


def average_checkpoints(paths: Sequence[StrPath], options: AverageOptions, run: Run) -> Report:
    check_push(options)
    run.progress.stage("reading the checkpoints")
    with ExitStack() as opened:
        choices = [choice for path in paths for choice in _choices(path, options, run)]
        for choice in choices:
            opened.enter_context(choice.checkpoint())
        choices, weights = _weighted(choices, options)
        report = _write(choices, weights, replace(options, weights=weights), run)
    report = replace(report, sources=[describe(choice.checkpoint()) for choice in choices], weights=list(weights))
    run.progress.finished(report := pushed(report, options, run))
    return report


def _write(choices: list[Choice], weights: Sequence[float], options: AverageOptions, run: Run) -> Report:
    destination = open_destination(output_of("hf-average", options), [one.checkpoint() for one in choices], options)
    identity = identify([choice.checkpoint() for choice in choices], options, run.bases)
    if destination.is_up_to_date(identity):
        return skipped(choices[-1], destination)
    plan = make_plan(average_skeletons(_skeletons(choices, options, run), weights), options)
    _note_rounding(plan)
    return produce(plan, identity, destination, verify_output, options, run)


def _skeletons(choices: list[Choice], options: AverageOptions, run: Run) -> list[Skeleton]:
    """Where adapters are averaged with full models, such as their base, the adapters' options are for them alone."""
    have_adapters = [any(map(is_peft_key, choice.checkpoint().tensors)) for choice in choices]
    plain = replace(options, merge=False, lora_alpha=None, adapter_config=None, adapter_name=None)
    return [
        wanted_skeleton(choice.checkpoint(), options if has or not any(have_adapters) else plain, choice.notes, run)
        for choice, has in zip(choices, have_adapters)
    ]


def _note_rounding(plan: Plan) -> None:
    if plan.dtype in HALVES and not plan.is_rounded and len(plan.skeleton.sources) > 1:
        plan.skeleton.notes.add(
            "note", "mean-rounded", "the mean is rounded to 16 bits (--dtype float32 keeps it whole)"
        )


def _choices(path: StrPath, options: AverageOptions, run: Run) -> Iterator[Choice]:
    """Numbered steps come in the order in which they were given, since --weights follows that."""
    if options.last is not None:
        yield from _last_steps(path, options.last, options, run)
    elif isinstance(numbers := options.steps_as_given(), tuple):
        yield from (run.only_choice(path, replace(options, step=number)) for number in numbers)
    else:
        yield from run.choices(path, options)


def _last_steps(path: StrPath, count: int, options: AverageOptions, run: Run) -> list[Choice]:
    """The newest saves are passed over while they are unfinished. A damaged one before them is not."""
    steps, notes = run.steps(path), Notes()
    choices: list[Choice] = []
    while steps and len(choices) < count:
        choice = run.open(steps.pop().snapshot(), options)
        problem = choice.outcome if isinstance(choice.outcome, CheckpointError) else choice.outcome.unfinished
        if problem and not choices:
            notes.add("warning", "step-skipped", f"skipped {choice.name}, which is unfinished or damaged: {problem}")
        else:
            choices.insert(0, choice)
    if len(choices) < count:
        held = f" ({some(choice.name for choice in choices)})" if choices else ""
        raise CheckpointError(
            f"--last {count} asks for more than the {counted(len(choices), 'whole step')} of {run.place(path)}{held}. "
            "Pass a run folder, and a smaller --last or --step all."
        )
    choices[-1].notes.extend(notes)
    return choices


def _weighted(choices: list[Choice], options: AverageOptions) -> tuple[list[Choice], tuple[float, ...]]:
    """The checkpoints that count, with shares that sum to 1. Steps of one run are put in the order of training."""
    names = some((choice.checkpoint().place for choice in choices), 12)
    if len(choices) < 2 and options.last is None:
        raise UsageError(
            f"An average needs at least two checkpoints, and only {names} is chosen. Pass several, or a run folder "
            "with --step all or --last N."
        )
    weights = options.given_weights() or [1.0] * len(choices)
    if len(weights) != len(choices):
        raise UsageError(
            f"--weights gives {counted(len(weights), 'number')} for {len(choices)} checkpoints: {names}. "
            "Give one for each, in that order."
        )
    pairs = [(choice, weight / sum(weights)) for choice, weight in zip(choices, weights) if weight]
    runs = {choice.checkpoint().place.parent.path for choice in choices}
    if len(runs) == 1 and len({choice.checkpoint().step for choice in choices} - {None}) == len(choices):
        pairs.sort(key=lambda pair: pair[0].checkpoint().step or 0)
    return [choice for choice, _ in pairs], tuple(share for _, share in pairs)
