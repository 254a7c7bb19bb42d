"""The commands and their options."""

import difflib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click import option
from click.core import ParameterSource

from fsdp_convert import api
from fsdp_convert.cli.config_file import with_flags_winning
from fsdp_convert.cli.display import Display
from fsdp_convert.cli.flags import (
    CONVERT,
    DEVICE,
    DISPLAY,
    OUTPUT,
    PUSH,
    SHOW_VERSION,
    SOURCE,
    STRICT,
    THREADS,
    flag,
    with_options,
)
from fsdp_convert.cli.process import is_first_rank, run, start
from fsdp_convert.cli.wrapping import Command, HelpContext
from fsdp_convert.options import (
    TARGETS,
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    ResumeOptions,
    SourceOptions,
    VerifyOptions,
    WatchOptions,
)
from fsdp_convert.ranks.launch import under_torchrun

_FORMS = ("peft", "merge", "raw")
_DISPLAY_FLAGS = ("--json", "-q", "--quiet", "-v", "--verbose")  # which may come before the command


def _display(given: dict[str, Any]) -> Display:
    return Display(**{name: given.pop(name) for name in ("as_json", "quiet", "verbose", "tensors") if name in given})


class _Commands(click.Group):
    """`convert` is the command where no other is named."""

    command_class, context_class = Command, HelpContext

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
@SHOW_VERSION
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


def _write(paths: Sequence[str], kind: type[ConvertOptions] | type[ResumeOptions], given: dict[str, Any]) -> None:
    display = _display(given)
    run(lambda: api.write(paths, kind(**given, distributed=under_torchrun()), display), display)


def _examine(paths: Sequence[str], kind: type[SourceOptions], given: dict[str, Any]) -> None:
    display = _display(given)
    run(lambda: display.finished(api.examine(paths, kind(**given), display)) if is_first_rank() else None, display)


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@with_options(*CONVERT)
def convert(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint as a model or adapter.

    CKPT is a run folder, a checkpoint folder, its shards' folder or any file in it, here or in object storage.
    The output is hf-<checkpoint folder> unless OUT or -o names another.
    """
    _write([checkpoint], ConvertOptions, with_flags_winning(_with_output(given), _FORMS))


@commands.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True)
@with_options(
    option("--last", type=int, metavar="N", help="The last N whole steps of a run folder."),
    option("--weights", metavar="W,W...", help="One for each checkpoint; they are normalised.  [default: equal]"),
    *CONVERT,
)
def average(checkpoints: tuple[str, ...], **given: Any) -> None:
    """Write the weighted mean of several checkpoints.

    Pass the checkpoints, or a run folder with --step or --last. Adapters need --merge.
    The output is hf-average unless -o names another.
    """
    given = with_flags_winning(with_flags_winning(given, _FORMS), ("step", "last"))
    _write(checkpoints, AverageOptions, given | {name: None for name in ("step", "last") if given[name] is False})


@commands.command()
@click.argument("run_folder", metavar="RUN")
@with_options(
    option(
        "--idle-timeout", type=float, metavar="SECONDS", help="End after this long with nothing new.  [default: never]"
    ),
    *CONVERT,
)
def watch(run_folder: str, **given: Any) -> None:
    """Convert each step of a running job as it is saved.

    Each step goes to hf-<checkpoint folder> inside -o. Steps that are already converted are skipped.
    """
    # The thread that opens new steps would otherwise wait 5 ms for the interpreter after each of its system calls.
    sys.setswitchinterval(1e-4)
    _write([run_folder], WatchOptions, with_flags_winning(given, _FORMS))


@commands.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@with_options(
    *SOURCE,
    flag("--merge", help="Compare the models that two adapters make, and not their factors."),
    flag("--raw", help="Compare the tensors under their stored names, with no base."),
    THREADS,
    flag("--tensors", help="List every tensor."),
    *DISPLAY,
)
def diff(first: str, second: str, **given: Any) -> None:
    """Say whether and where two models' weights differ.

    A and B are checkpoints or model folders. The exit status is 0 whether or not they differ.
    """
    _examine([first, second], DiffOptions, with_flags_winning(given, ("merge", "raw")))


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@with_options(*SOURCE, flag("--tensors", help="List every tensor."), *DISPLAY)
def inspect(checkpoint: str, **given: Any) -> None:
    """Say what a folder is, if it is whole, and what to run."""
    _examine([checkpoint], SourceOptions, given)


@commands.command()
@click.argument("output", metavar="OUT")
@with_options(
    option("--against", metavar="CKPT", help="Compare every tensor, and the logits, with this checkpoint."),
    *SOURCE,
    option("--prompt", metavar="TEXT", help="With --against, also print a short greedy continuation."),
    DEVICE,
    STRICT,
    *DISPLAY,
)
def verify(output: str, **given: Any) -> None:
    """Check an output against its checksums or its checkpoint.

    OUT may also be the folder that --step all or watch wrote into. With --against RUN, this then lists the steps
    that are safe to delete. Nothing is deleted.
    """
    _examine([output], VerifyOptions, given)


@commands.command("prepare-resume")
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@with_options(
    option("--for", "target", type=click.Choice(TARGETS), help="What will load it.  [default: what wrote it]"),
    flag("--raw", help="Keep the module's own names, with no base."),
    flag("--weights-only", help="Go on without the optimizer's state."),
    *SOURCE,
    *OUTPUT,
    STRICT,
    *DISPLAY,
)
def prepare_resume(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint that other hardware can continue from.

    The output is resume/<checkpoint folder> unless OUT or -o names another.
    """
    _write([checkpoint], ResumeOptions, _with_output(given))


@commands.command()
@click.argument("output", metavar="OUT")
@click.argument("repo")
@with_options(*PUSH, *DISPLAY)
def push(output: str, repo: str, **given: Any) -> None:
    """Upload a converted folder to the Hub, as one commit."""
    display = _display(given)
    run(lambda: display.finished(api.push(output, repo, **given)) if is_first_rank() else None, display)


def main() -> None:
    start(commands)
