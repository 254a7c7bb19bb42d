"""The verbs, for Python. Their keyword arguments are the fields of the classes in `options`."""

import functools
import os
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from fsdp_convert.errors import UsageError
from fsdp_convert.options import ConvertOptions, LoadOptions, ResumeOptions, SourceOptions, StrPath, VerifyOptions
from fsdp_convert.ranks.group import Group
from fsdp_convert.ranks.launch import lead, under_torchrun
from fsdp_convert.reports import InspectReport, Progress, PushReport, Report, VerifyReport

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _taking(
    options: Callable[Keywords, Options],
) -> Callable[[Callable[[StrPath, Options], Result]], Callable[Concatenate[StrPath, Keywords], Result]]:
    """Give a verb the keyword arguments of an options class, for type checkers and for `help`."""

    def decorate(verb: Callable[[StrPath, Options], Result]) -> Callable[Concatenate[StrPath, Keywords], Result]:
        @functools.wraps(verb)
        def call(path: StrPath, /, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Result:
            return verb(path, options(*args, **kwargs))

        own = signature(verb)
        first = next(iter(own.parameters.values())).replace(kind=Parameter.POSITIONAL_ONLY)
        call.__signature__ = own.replace(parameters=[first, *signature(options).parameters.values()])  # type: ignore[attr-defined]
        return call

    return decorate


def write(
    checkpoint: StrPath, options: ConvertOptions | ResumeOptions, progress: Progress | None = None
) -> list[Report]:
    """Run a verb that writes, for the functions below and for the command line."""
    from fsdp_convert.commands.run import Run

    def work(group: Group) -> list[Report]:
        run = Run(group, progress or Progress())
        if isinstance(options, ResumeOptions):
            from fsdp_convert.commands.prepare_resume import prepare_steps

            return prepare_steps(checkpoint, options, run)
        from fsdp_convert.commands.convert import convert_steps

        return convert_steps(checkpoint, options, run)

    return lead(checkpoint, options.distributed, work)[0]


@_taking(ConvertOptions)
def convert(checkpoint: StrPath, options: ConvertOptions) -> Report:
    """Write one checkpoint as a Hugging Face model or adapter."""
    if options.several_steps:
        raise UsageError("convert() takes one step. convert_steps() takes several.")
    return write(checkpoint, options)[0]


@_taking(ConvertOptions)
def convert_steps(run_folder: StrPath, options: ConvertOptions) -> list[Report]:
    """Convert several steps, given by `step`. One that fails has the status `failed`, and the rest go on."""
    return write(run_folder, options)


@_taking(ResumeOptions)
def prepare_resume(checkpoint: StrPath, options: ResumeOptions) -> Report:
    """Write a checkpoint from which training continues without FSDP, or on any number of ranks."""
    if options.several_steps:
        raise UsageError("prepare_resume() takes one step.")
    return write(checkpoint, options)[0]


@_taking(LoadOptions)
def load_model(checkpoint: StrPath, options: LoadOptions) -> Any:
    """Return the live model, a `PeftModel` for an adapter. Under torchrun every rank calls this, and gets its shard."""
    from fsdp_convert.commands.load import load
    from fsdp_convert.commands.run import Run

    distributed = under_torchrun() if options.distributed is None else options.distributed
    return lead(checkpoint, distributed, lambda group: load(checkpoint, options, Run(group)))[1].kept


@_taking(SourceOptions)
def inspect(checkpoint: StrPath, options: SourceOptions) -> InspectReport:
    """Say what a checkpoint is, and whether it is whole."""
    from fsdp_convert.commands.inspect import inspect_path

    return inspect_path(checkpoint, options)


@_taking(VerifyOptions)
def verify(output: StrPath, options: VerifyOptions) -> VerifyReport:
    """Check a converted folder against its checksums and, with `against`, its checkpoint."""
    from fsdp_convert.commands.verify import verify as verify_folder

    return verify_folder(output, options)


def push(output: StrPath, repo: str, *, private: bool | None = None, branch: str | None = None) -> PushReport:
    """Upload a converted folder to the Hub, as one commit."""
    from fsdp_convert.publish.hub.push import push_folder

    url = push_folder(Path(output).expanduser(), repo, private=private, branch=branch)
    return PushReport(output=os.fspath(output), repo=repo, url=url)
