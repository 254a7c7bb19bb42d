"""The commands and their options."""

import difflib
import sys
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fsdp_convert import api
from fsdp_convert.cli.config_file import read_config, with_flags_winning
from fsdp_convert.cli.display import Display
from fsdp_convert.cli.process import is_first_rank, run, start
from fsdp_convert.distributed.launch import under_torchrun
from fsdp_convert.errors import MissingOption
from fsdp_convert.options import (
    BRANCH,
    PRIVATE,
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    Option,
    OutputOptions,
    ResumeOptions,
    SourceOptions,
    VerifyOptions,
    WatchOptions,
    declared,
)
from fsdp_convert.version import VERSION

_DISPLAY_FLAGS = ("--json", "-q", "--quiet", "-v", "--verbose")  # which may come before the command
_SHOW_VERSION = click.version_option(VERSION, prog_name="fsdp-convert")
_LIST_TENSORS = click.option("--tensors", is_flag=True, help="List every tensor.")
_COMMON = (
    click.option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=read_config,
        is_eager=True,
        expose_value=False,
        help="These options from a YAML file; flags win.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each output, and nothing else."),
    click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors."),
    click.option("-v", "--verbose", is_flag=True, help="Print each stage, and tracebacks."),
    _SHOW_VERSION,
)


def _as_flag(name: str, option: Option) -> Callable[[Any], Any]:
    flag = partial(click.option, *option.spellings(name), name, default=option.default, help=option.help)
    if not option.metavar and not option.choices:
        return flag(is_flag=True)
    kind = click.Choice(option.choices, case_sensitive=False) if option.choices else option.type
    return flag(type=kind, metavar=option.metavar, multiple=option.repeats)


def _taking(options: dict[str, Option]) -> Callable[[Any], Any]:
    """Give a command these options, and those that all commands have."""

    def decorate(command: Any) -> Any:
        for add in reversed([*(_as_flag(name, option) for name, option in options.items() if option.help), *_COMMON]):
            command = add(command)
        return command

    return decorate


def _display(given: dict[str, Any]) -> Display:
    return Display(**{name: given.pop(name) for name in ("as_json", "quiet", "verbose", "tensors") if name in given})


def _call(verb: Callable[..., Any], operands: list[Any], kind: type[SourceOptions], given: dict[str, Any]) -> None:
    """Run one of the functions of `api`, and exit."""
    display = _display(given)
    display.is_brief = kind is WatchOptions
    run(partial(_work, unwrap(verb), operands, kind, with_flags_winning(given, declared(kind)), display), display)


def _work(
    verb: Callable[..., Any], operands: list[Any], kind: type[SourceOptions], given: dict[str, Any], display: Display
) -> None:
    """Ranks share a verb that writes, which reports each output as it is done. The first runs any other alone.

    If it needs an option that no file tells, a user at a terminal is asked, and the verb starts again.
    """
    try:
        if issubclass(kind, OutputOptions):
            verb(*operands, kind(**given, distributed=under_torchrun()), display)
        elif is_first_rank():
            display.finished(verb(*operands, kind(**given), display))
        return
    except MissingOption as missing:
        if under_torchrun() or not (sys.stdin and sys.stdin.isatty()):
            raise
        is_number = declared(kind)[missing.option].type is float
        answer = display.ask(missing, click.FloatRange(0, min_open=True) if is_number else click.STRING)
        given = given | {missing.option: answer}
    _work(verb, operands, kind, given, display)


class _Commands(click.Group):
    """`convert` is the command where no other is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = next((at for at, word in enumerate(args) if word not in _DISPLAY_FLAGS), 0)
        if not args or args[at] in ("-h", "--help", "--version"):
            return super().parse_args(ctx, args[at:])
        if args[at] in self.commands:
            return super().parse_args(ctx, [args[at], *args[:at], *args[at + 1 :]])
        has_operand = any(not word.startswith("-") for word in args[at + 1 : at + 2])
        nearest = difflib.get_close_matches(args[at], self.commands, n=1, cutoff=0.7)
        if has_operand and nearest and not Path(args[at]).exists():
            raise click.UsageError(f"There is no command {args[at]!r}. Did you mean {nearest[0]!r}?", ctx)
        return super().parse_args(ctx, ["convert", *args])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        self.commands["convert"].format_options(ctx, formatter)


@click.group(
    "fsdp-convert", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@_SHOW_VERSION
def commands() -> None:
    """Turn FSDP shards into a Hugging Face model or LoRA adapter.

    \b
        fsdp-convert ckpt/ --base EleutherAI/pythia-2.8b [--peft | --merge]
        torchrun --nproc-per-node 8 -m fsdp_convert ckpt/ --base ...

    With no command, `convert` is meant, and the options below are its own. Each command has a --help.
    """


def _with_output(given: dict[str, Any]) -> dict[str, Any]:
    """OUT after the checkpoint is another way to write -o."""
    if (output := given.pop("out")) is None:
        return given
    if click.get_current_context().get_parameter_source("output") is ParameterSource.COMMANDLINE:
        raise click.UsageError(
            f"The output is named twice, as {output} and with -o. To convert several steps, pass their run folder "
            "and --step."
        )
    return given | {"output": output}


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@_taking(declared(ConvertOptions))
def convert(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint as a model or adapter.

    CKPT is a run folder, a checkpoint folder, its shards' folder or any file in it, here or in object storage.
    The output is hf-<checkpoint folder> unless OUT or -o names another.
    """
    _call(api.convert_steps, [checkpoint], ConvertOptions, _with_output(given))


@commands.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True)
@_taking(declared(AverageOptions))
def average(checkpoints: tuple[str, ...], **given: Any) -> None:
    """Write the weighted mean of several checkpoints.

    Pass the checkpoints, or a run folder with --step or --last. Adapters need --merge.
    The output is hf-average unless -o names another.
    """
    _call(api.average, [checkpoints], AverageOptions, given)


@commands.command()
@click.argument("run_folder", metavar="RUN")
@_taking(declared(WatchOptions))
def watch(run_folder: str, **given: Any) -> None:
    """Convert each step of a running job as it is saved.

    Each step goes to hf-<checkpoint folder> inside -o. Steps that are already converted are skipped.
    It ends with the step that Trainer's state calls the last.
    """
    # The thread that opens new steps would otherwise wait 5 ms for the interpreter after each of its system calls.
    sys.setswitchinterval(1e-4)
    _call(api.watch, [run_folder], WatchOptions, given)


@commands.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@_LIST_TENSORS
@_taking(declared(DiffOptions))
def diff(first: str, second: str, **given: Any) -> None:
    """Say whether and where two models' weights differ.

    A and B are checkpoints, model folders or Hub ids. The exit status is 0 whether or not they differ.
    """
    _call(api.diff, [first, second], DiffOptions, given)


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@_LIST_TENSORS
@_taking(declared(SourceOptions))
def inspect(checkpoint: str, **given: Any) -> None:
    """Say what a folder is, if it is whole, and what to run."""
    _call(api.inspect, [checkpoint], SourceOptions, given)


@commands.command()
@click.argument("output", metavar="OUT")
@_taking(declared(VerifyOptions))
def verify(output: str, **given: Any) -> None:
    """Check an output against its checksums or its checkpoint.

    OUT may also be the folder that --step all or watch wrote into. With --against RUN, this then lists the steps
    that are safe to delete. Nothing is deleted.
    """
    _call(api.verify, [output], VerifyOptions, given)


@commands.command("prepare-resume")
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@_taking(declared(ResumeOptions))
def prepare_resume(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint that other hardware can continue from.

    The output is resume/<checkpoint folder> unless OUT or -o names another.
    """
    _call(api.prepare_resume_steps, [checkpoint], ResumeOptions, _with_output(given))


@commands.command()
@click.argument("output", metavar="OUT")
@click.argument("repo")
@_taking({"private": PRIVATE, "branch": BRANCH})
def push(output: str, repo: str, **given: Any) -> None:
    """Upload a converted folder to the Hub, as one commit."""
    display = _display(given)
    run(lambda: display.finished(api.push(output, repo, **given)) if is_first_rank() else None, display)


def main() -> None:
    start(commands, main)
