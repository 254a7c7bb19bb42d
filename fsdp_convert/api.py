"""The verbs, for Python. Their keyword arguments are the fields of the classes in `options`.

Each imports its command when it is called, since importing torch takes seconds.
"""

import functools
import os
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Any, Concatenate, ParamSpec, TypeVar

from fsdp_convert.distributed.launch import run_on_rank_zero, under_torchrun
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
from fsdp_convert.reports import DiffReport, InspectReport, Progress, PushReport, Report, VerifyReport
from fsdp_convert.storage.remote import forget_clients

Keywords = ParamSpec("Keywords")
Operand = TypeVar("Operand")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _with_keywords(verb: Callable[..., Any], options: Callable[..., Any]) -> Any:
    """The verb with the fields of an options class in place of its last two parameters, also in what `help` shows.

    The command line unwraps it, and passes the options and a display of its own.
    """

    @functools.wraps(verb)
    def call(*operands: Any, **keywords: Any) -> Any:
        forget_clients()
        return verb(*operands, options(**keywords), Progress())

    own = signature(verb)
    *first, _, _ = (parameter.replace(kind=Parameter.POSITIONAL_ONLY) for parameter in own.parameters.values())
    call.__signature__ = own.replace(parameters=[*first, *signature(options).parameters.values()])  # type: ignore[attr-defined]
    return call


def _taking(
    options: Callable[Keywords, Options],
) -> Callable[[Callable[[Operand, Options, Progress], Result]], Callable[Concatenate[Operand, Keywords], Result]]:
    """`_with_keywords` as a decorator that type checkers understand, for a verb with one operand."""
    return functools.partial(_with_keywords, options=options)


def _taking_two_and(
    options: Callable[Keywords, Options],
) -> Callable[
    [Callable[[StrPath, StrPath, Options, Progress], Result]], Callable[Concatenate[StrPath, StrPath, Keywords], Result]
]:
    return functools.partial(_with_keywords, options=options)


@_taking(ConvertOptions)
def convert(checkpoint: StrPath, options: ConvertOptions, progress: Progress) -> Report:
    """Write one checkpoint as a Hugging Face model or adapter."""
    if options.several_steps:
        raise UsageError("convert() takes one step. convert_steps() takes several.")
    from fsdp_convert.commands.convert import convert_steps
    from fsdp_convert.run import on_first_rank

    return on_first_rank(convert_steps, checkpoint, options, progress)[0]


@_taking(ConvertOptions)
def convert_steps(run_folder: StrPath, options: ConvertOptions, progress: Progress) -> list[Report]:
    """Convert several steps, given by `step`. One that fails has the status `failed`, and the rest go on."""
    from fsdp_convert.commands.convert import convert_steps
    from fsdp_convert.run import on_first_rank

    return on_first_rank(convert_steps, run_folder, options, progress)


@_taking(AverageOptions)
def average(checkpoints: StrPath | Sequence[StrPath], options: AverageOptions, progress: Progress) -> Report:
    """Write the weighted mean of a list of checkpoints, or of a run folder's steps as `step` or `last` chooses them."""
    paths = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)
    if not paths:
        raise UsageError("No checkpoint is given. Pass several, or a run folder with --step all or --last N.")
    from fsdp_convert.commands.average import average_checkpoints
    from fsdp_convert.run import on_first_rank

    return on_first_rank(average_checkpoints, paths, options, progress)


@_taking(WatchOptions)
def watch(run_folder: StrPath, options: WatchOptions, progress: Progress) -> list[Report]:
    """Convert each step as it is saved, until the last, `idle_timeout` seconds with nothing new, or an interrupt."""
    from fsdp_convert.commands.watch import watch_run
    from fsdp_convert.run import on_first_rank

    return on_first_rank(watch_run, run_folder, options, progress)


@_taking(ResumeOptions)
def prepare_resume(checkpoint: StrPath, options: ResumeOptions, progress: Progress) -> Report:
    """Write a checkpoint from which training continues without FSDP, or on any number of ranks."""
    if options.several_steps:
        raise UsageError("prepare_resume() takes one step.")
    return prepare_resume_steps(checkpoint, options, progress)[0]


def prepare_resume_steps(run_folder: StrPath, options: ResumeOptions, progress: Progress) -> list[Report]:
    """For the command line, which also takes several steps."""
    from fsdp_convert.commands.prepare_resume import prepare_steps
    from fsdp_convert.run import on_first_rank

    return on_first_rank(prepare_steps, run_folder, options, progress)


@_taking(LoadOptions)
def load_model(checkpoint: StrPath, options: LoadOptions, progress: Progress) -> Any:
    """Return the live model, a `PeftModel` for an adapter. Under torchrun every rank calls this, and gets its shard."""
    from fsdp_convert.commands.load import load

    distributed = under_torchrun() if options.distributed is None else options.distributed
    return run_on_rank_zero(checkpoint, distributed, functools.partial(load, checkpoint, options))[1].kept


@_taking(SourceOptions)
def inspect(checkpoint: StrPath, options: SourceOptions, progress: Progress) -> InspectReport:
    """Say what a checkpoint is, and whether it is whole. For a run folder, also list its steps."""
    from fsdp_convert.commands.inspect import inspect_path
    from fsdp_convert.run import Run

    return inspect_path(checkpoint, options, Run(progress=progress))


@_taking(VerifyOptions)
def verify(output: StrPath, options: VerifyOptions, progress: Progress) -> VerifyReport:
    """Check a converted folder, or a folder of them, by its checksums and, with `against`, against its checkpoint."""
    from fsdp_convert.commands.verify import verify_folder

    return verify_folder(output, options, progress)


@_taking_two_and(DiffOptions)
def diff(first: StrPath, second: StrPath, options: DiffOptions, progress: Progress) -> DiffReport:
    """Say how far each tensor differs between two checkpoints or model folders."""
    from fsdp_convert.commands.diff import diff_checkpoints
    from fsdp_convert.run import Run

    return diff_checkpoints([first, second], options, Run(progress=progress))


def push(output: StrPath, repo: str, *, private: bool | None = None, branch: str | None = None) -> PushReport:
    """Upload a converted folder to the Hub, as one commit."""
    from fsdp_convert.publish.hub.push import push_folder

    forget_clients()
    url = push_folder(os.fspath(output), repo, private=private, branch=branch)
    return PushReport(output=os.fspath(output), repo=repo, url=url)
