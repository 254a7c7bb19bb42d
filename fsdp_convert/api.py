"""The verbs, for Python. Their keyword arguments are the fields of the classes in `options`."""

import functools
import os
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Any, Concatenate, ParamSpec, TypeVar

from fsdp_convert.errors import UsageError
from fsdp_convert.options import (
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    LoadOptions,
    ResumeOptions,
    SourceOptions,
    StrPath,
    VerifyOptions,
    WatchOptions,
)
from fsdp_convert.ranks.group import Group
from fsdp_convert.ranks.launch import lead, under_torchrun
from fsdp_convert.reports import DiffReport, InspectReport, Progress, PushReport, Report, VerifyReport

Keywords = ParamSpec("Keywords")
Operand = TypeVar("Operand")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _with_keywords(verb: Callable[..., Any], options: Callable[..., Any]) -> Any:
    """The verb with the fields of an options class in place of its last parameter, also in what `help` shows."""

    @functools.wraps(verb)
    def call(*operands: Any, **keywords: Any) -> Any:
        return verb(*operands, options(**keywords))

    own = signature(verb)
    *first, _ = (parameter.replace(kind=Parameter.POSITIONAL_ONLY) for parameter in own.parameters.values())
    call.__signature__ = own.replace(parameters=[*first, *signature(options).parameters.values()])  # type: ignore[attr-defined]
    return call


def _taking(
    options: Callable[Keywords, Options],
) -> Callable[[Callable[[Operand, Options], Result]], Callable[Concatenate[Operand, Keywords], Result]]:
    """`_with_keywords` as a decorator that type checkers understand, for a verb with one operand."""
    return functools.partial(_with_keywords, options=options)


def _taking_two_and(
    options: Callable[Keywords, Options],
) -> Callable[
    [Callable[[StrPath, StrPath, Options], Result]], Callable[Concatenate[StrPath, StrPath, Keywords], Result]
]:
    return functools.partial(_with_keywords, options=options)


def write(paths: Sequence[StrPath], options: ConvertOptions | ResumeOptions, progress: Progress) -> list[Report]:
    """Run the verb that takes these options and writes, for the functions below and for the command line."""
    from fsdp_convert.commands.run import Run, common_folder

    def work(group: Group) -> list[Report]:
        run = Run(group, progress)
        if isinstance(options, ResumeOptions):
            from fsdp_convert.commands.prepare_resume import prepare_steps

            return prepare_steps(paths[0], options, run)
        if isinstance(options, AverageOptions):
            from fsdp_convert.commands.whole_runs.average import average_checkpoints

            return [average_checkpoints(paths, options, run)]
        if isinstance(options, WatchOptions):
            from fsdp_convert.commands.whole_runs.watch import watch_run

            return watch_run(paths[0], options, run)
        from fsdp_convert.commands.convert import convert_steps

        return convert_steps(paths[0], options, run)

    if not paths:
        raise UsageError("No checkpoint is given. Pass several, or a run folder with --step all or --last N.")
    return lead(common_folder(paths), options.distributed, work)[0]


def examine(paths: Sequence[StrPath], options: SourceOptions, progress: Progress) -> Any:
    """Run the verb that takes these options and only reads, and return its report."""
    if isinstance(options, VerifyOptions):
        from fsdp_convert.commands.verify import verify_folder

        return verify_folder(paths[0], options, progress)
    from fsdp_convert.commands.run import Run

    if isinstance(options, DiffOptions):
        from fsdp_convert.commands.whole_runs.diff import diff_checkpoints

        return diff_checkpoints(paths, options, Run(progress=progress))
    from fsdp_convert.commands.inspect import inspect_path

    return inspect_path(paths[0], options, Run(progress=progress))


@_taking(ConvertOptions)
def convert(checkpoint: StrPath, options: ConvertOptions) -> Report:
    """Write one checkpoint as a Hugging Face model or adapter."""
    if options.several_steps:
        raise UsageError("convert() takes one step. convert_steps() takes several.")
    return write([checkpoint], options, Progress())[0]


@_taking(ConvertOptions)
def convert_steps(run_folder: StrPath, options: ConvertOptions) -> list[Report]:
    """Convert several steps, given by `step`. One that fails has the status `failed`, and the rest go on."""
    return write([run_folder], options, Progress())


@_taking(AverageOptions)
def average(checkpoints: StrPath | Sequence[StrPath], options: AverageOptions) -> Report:
    """Write the weighted mean of a list of checkpoints, or of a run folder's steps as `step` or `last` chooses them."""
    paths = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)
    return write(paths, options, Progress())[0]


@_taking(WatchOptions)
def watch(run_folder: StrPath, options: WatchOptions) -> list[Report]:
    """Convert each step as it is saved, until `idle_timeout` seconds pass with nothing new, or a KeyboardInterrupt."""
    return write([run_folder], options, Progress())


@_taking(ResumeOptions)
def prepare_resume(checkpoint: StrPath, options: ResumeOptions) -> Report:
    """Write a checkpoint from which training continues without FSDP, or on any number of ranks."""
    if options.several_steps:
        raise UsageError("prepare_resume() takes one step.")
    return write([checkpoint], options, Progress())[0]


@_taking(LoadOptions)
def load_model(checkpoint: StrPath, options: LoadOptions) -> Any:
    """Return the live model, a `PeftModel` for an adapter. Under torchrun every rank calls this, and gets its shard."""
    from fsdp_convert.commands.load import load
    from fsdp_convert.commands.run import Run

    distributed = under_torchrun() if options.distributed is None else options.distributed
    return lead(checkpoint, distributed, lambda group: load(checkpoint, options, Run(group)))[1].kept


@_taking(SourceOptions)
def inspect(checkpoint: StrPath, options: SourceOptions) -> InspectReport:
    """Say what a checkpoint is, and whether it is whole. For a run folder, also list its steps."""
    report: InspectReport = examine([checkpoint], options, Progress())
    return report


@_taking(VerifyOptions)
def verify(output: StrPath, options: VerifyOptions) -> VerifyReport:
    """Check a converted folder, or a folder of them, by its checksums and, with `against`, against its checkpoint."""
    report: VerifyReport = examine([output], options, Progress())
    return report


@_taking_two_and(DiffOptions)
def diff(first: StrPath, second: StrPath, options: DiffOptions) -> DiffReport:
    """Say how far each tensor differs between two checkpoints or model folders."""
    report: DiffReport = examine([first, second], options, Progress())
    return report


def push(output: StrPath, repo: str, *, private: bool | None = None, branch: str | None = None) -> PushReport:
    """Upload a converted folder to the Hub, as one commit."""
    from fsdp_convert.publish.hub.push import push_folder

    url = push_folder(os.fspath(output), repo, private=private, branch=branch)
    return PushReport(output=os.fspath(output), repo=repo, url=url)
