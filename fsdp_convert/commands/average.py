"""The `average` verb: the weighted mean of several checkpoints, as an ordinary output."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from fsdp_convert.checkpoint.adapters import is_peft_key
from fsdp_convert.checkpoint.checkpoint import OpenedStep
from fsdp_convert.checks.levels import verify_output
from fsdp_convert.commands.convert import check_push, pushed
from fsdp_convert.errors import CheckpointError, UsageError
from fsdp_convert.messages import counted, some
from fsdp_convert.options import AverageOptions, StrPath
from fsdp_convert.pipeline import plan_for, produce, skipped, wanted_skeleton
from fsdp_convert.publish.destination import open_destination
from fsdp_convert.publish.identity import identify
from fsdp_convert.reports import Notes, Report
from fsdp_convert.run import Run, describe, output_of
from fsdp_convert.skeleton.average import average_skeletons
from fsdp_convert.skeleton.skeleton import Skeleton


def average_checkpoints(paths: Sequence[StrPath], options: AverageOptions, run: Run) -> Report:
    check_push(options)
    run.progress.stage("reading the checkpoints")
    with ExitStack() as stack:
        opened_steps = [opened for path in paths for opened in _open_steps(path, options, run)]
        for opened in opened_steps:
            stack.enter_context(opened.checkpoint())
        opened_steps, weights = _weighted(opened_steps, options)
        report = _write(opened_steps, weights, replace(options, weights=weights), run)
    report = replace(report, sources=[describe(opened.checkpoint()) for opened in opened_steps], weights=list(weights))
    run.progress.finished(report := pushed(report, options, run))
    return report


def _write(opened_steps: list[OpenedStep], weights: Sequence[float], options: AverageOptions, run: Run) -> Report:
    destination = open_destination(
        output_of("hf-average", options), [one.checkpoint() for one in opened_steps], options
    )
    identity = identify([opened.checkpoint() for opened in opened_steps], options, run.bases)
    if destination.is_up_to_date(identity):
        return skipped(opened_steps[-1], destination)
    plan = plan_for(destination, average_skeletons(_skeletons(opened_steps, options, run), weights), options)
    return produce(plan, identity, destination, verify_output, options, run)


def _skeletons(opened_steps: list[OpenedStep], options: AverageOptions, run: Run) -> list[Skeleton]:
    """Where adapters are averaged with full models, such as their base, the adapters' options are for them alone."""
    have_adapters = [any(map(is_peft_key, opened.checkpoint().tensors)) for opened in opened_steps]
    plain = replace(options, merge=False, lora_alpha=None, adapter_config=None, adapter_name=None)
    return [
        wanted_skeleton(opened.checkpoint(), options if has or not any(have_adapters) else plain, opened.notes, run)
        for opened, has in zip(opened_steps, have_adapters)
    ]


def _open_steps(path: StrPath, options: AverageOptions, run: Run) -> Iterator[OpenedStep]:
    """Numbered steps come in the order in which they were given, since --weights follows that."""
    if options.last is not None:
        yield from _last_steps(path, options.last, options, run)
    elif isinstance(numbers := options.steps_as_given(), tuple):
        yield from (run.open_one_step(path, replace(options, step=number)) for number in numbers)
    else:
        yield from run.open_steps(path, options)


def _last_steps(path: StrPath, count: int, options: AverageOptions, run: Run) -> list[OpenedStep]:
    """The newest saves are passed over while they are unfinished. A damaged one before them is not."""
    steps, notes = run.steps(path), Notes()
    opened_steps: list[OpenedStep] = []
    while steps and len(opened_steps) < count:
        opened = run.open(steps.pop().snapshot(), options)
        problem = opened.outcome if isinstance(opened.outcome, CheckpointError) else opened.outcome.unfinished
        if problem and not opened_steps:
            notes.add("warning", "step-skipped", f"skipped {opened.name}, which is unfinished or damaged: {problem}")
        else:
            opened_steps.insert(0, opened)
    if len(opened_steps) < count:
        held = f" ({some(opened.name for opened in opened_steps)})" if opened_steps else ""
        raise CheckpointError(
            f"--last {count} asks for more than the {counted(len(opened_steps), 'whole step')} of "
            f"{run.place(path)}{held}. Pass a run folder, and a smaller --last or --step all."
        )
    opened_steps[-1].notes.extend(notes)
    return opened_steps


def _weighted(opened_steps: list[OpenedStep], options: AverageOptions) -> tuple[list[OpenedStep], tuple[float, ...]]:
    """The checkpoints that count, with shares that sum to 1. Steps of one run are put in the order of training."""
    names = some((opened.checkpoint().place for opened in opened_steps), 12)
    if len(opened_steps) < 2 and options.last is None:
        raise UsageError(
            f"An average needs at least two checkpoints, and only {names} is chosen. Pass several, or a run folder "
            "with --step all or --last N."
        )
    weights = options.given_weights() or [1.0] * len(opened_steps)
    if len(weights) != len(opened_steps):
        raise UsageError(
            f"--weights gives {counted(len(weights), 'number')} for {len(opened_steps)} checkpoints: {names}. "
            "Give one for each, in that order."
        )
    pairs = [(opened, weight / sum(weights)) for opened, weight in zip(opened_steps, weights) if weight]
    runs = {opened.checkpoint().place.parent.path for opened in opened_steps}
    if len(runs) == 1 and len({opened.checkpoint().step for opened in opened_steps} - {None}) == len(opened_steps):
        pairs.sort(key=lambda pair: pair[0].checkpoint().step or 0)
    return [opened for opened, _ in pairs], tuple(share for _, share in pairs)
