"""The commands and their options."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fsdp_convert import api
from fsdp_convert.cli.config_file import read_config, with_flags_winning
from fsdp_convert.cli.display import Display
from fsdp_convert.cli.process import is_first_rank, run, start
from fsdp_convert.cli.wrapping import Command, HelpContext
from fsdp_convert.options import DEVICES, DTYPES, LEVELS, SHORT_DTYPES, TARGETS, ConvertOptions, ResumeOptions
from fsdp_convert.ranks.launch import under_torchrun
from fsdp_convert.version import VERSION

Decorator = Callable[[Any], Any]
option = click.option
_DISPLAY_FLAGS = ("--json", "-q", "--quiet", "-v", "--verbose")  # which may come before the command


def _flag(*names: str, help: str) -> Decorator:
    return option(*names, is_flag=True, help=help)


_SOURCE = [
    option("--base", metavar="ID|DIR", help="The model that training started from."),
    option("--base-revision", metavar="R", help="Its branch, tag or commit on the Hub."),
    option("--subfolder", metavar="NAME", help="The part of the base, such as unet.  [default: the one that fits]"),
    option("--step", metavar="N[,N...]|last|best|all", help="Which checkpoints of a run folder.  [default: last]"),
    option("--select", metavar="NAME", help="Which model, where there are several: ema, or 1."),
    option("--model-class", metavar="NAME", help="The transformers class.  [default: the one that fits]"),
    option("--adapter-name", metavar="N", help="Which adapter, where there are several."),
    option("--lora-alpha", type=float, metavar="A", help="The adapter's alpha, which shards do not store."),
    option("--adapter-config", metavar="FILE", help="The adapter_config.json of the training run."),
    option("--names", metavar="FILE", help="YAML that maps a trainer's own tensor names to the model's."),
    _flag("--frozen-from-base", help="Take the parameters that the checkpoint lacks from the base."),
    _flag("--trust-remote-code", help="Run the base repo's own Python files."),
]
_DEVICE = option("--device", type=click.Choice(DEVICES), default="auto", help="Where verification runs the model.")
_STRICT = _flag("--strict", help="Refuse on any warning, and any check that cannot run.")
_VERSION = click.version_option(VERSION, prog_name="fsdp-convert")
_OUTPUT = [
    option("-o", "--output", metavar="DIR", help="Where to write. With several steps, one folder each inside it."),
    _flag("--overwrite", help="Replace an existing output, once the new one is verified."),
    _flag("--skip-existing", help="Keep an output that is this checkpoint with these options."),
    option("--tokenizer", metavar="ID|DIR", help="The one to ship.  [default: the checkpoint's, else the base's]"),
    option("--threads", type=int, metavar="N", help="Reads in flight.  [default: as the storage needs]"),
    _flag("--dry-run", help="Plan and print, but write nothing."),
]
_PUSH = [
    option("--private/--public", default=None, help="For a new repo.  [default: private]"),
    option("--branch", metavar="B", help="The branch to push to. Several steps each get their own."),
]
_DISPLAY = [
    option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=read_config,
        is_eager=True,
        expose_value=False,
        help="These options from a YAML file; flags win.",
    ),
    _flag("--json", "as_json", help="Print one JSON object for each output, and nothing else."),
    _flag("-q", "--quiet", help="Print only warnings and errors."),
    _flag("-v", "--verbose", help="Print each stage, and tracebacks."),
    _VERSION,
]


def _with(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for add in reversed(options):
            command = add(command)
        return command

    return decorate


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
@_VERSION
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


def _write(checkpoint: str, kind: type[ConvertOptions] | type[ResumeOptions], given: dict[str, Any]) -> None:
    display = _display(given)
    run(lambda: api.write(checkpoint, kind(**given, distributed=under_torchrun()), display), display)


def _answer(verb: Callable[..., Any], arguments: tuple[str, ...], given: dict[str, Any]) -> None:
    display = _display(given)
    run(lambda: display.finished(verb(*arguments, **given)) if is_first_rank() else None, display)


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@_with(
    *_SOURCE,
    _flag("--peft", help="Write the adapter. That is the default if there is one; with this, none is an error."),
    _flag("--merge", help="Write the full model, with the adapter merged in."),
    _flag("--raw", help="Consolidate the tensors under their own names, with no base."),
    *_OUTPUT,
    option(
        "--dtype",
        type=click.Choice([*DTYPES, *SHORT_DTYPES], case_sensitive=False),
        metavar="auto|keep|bf16|fp16|fp32",
        default="auto",
        help="auto narrows float32 to the base's; keep is exact.",
    ),
    option("--max-shard-size", metavar="SIZE", default="5GB", show_default=True, help="Of each weights file."),
    option("--verify", type=click.Choice(LEVELS), help="How far.  [default: forward; tensors for an adapter]"),
    option("--prompt", metavar="TEXT", help="Also print a short greedy continuation."),
    _DEVICE,
    _STRICT,
    option("--push-to-hub", metavar="REPO", help="Upload the verified output."),
    *_PUSH,
    *_DISPLAY,
)
def convert(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint as a model or adapter.

    CKPT is a run folder, a checkpoint folder, its shards' folder or any file in it, here or in object storage.
    The output is hf-<checkpoint folder> unless OUT or -o names another.
    """
    _write(checkpoint, ConvertOptions, with_flags_winning(_with_output(given), ("peft", "merge", "raw")))


@commands.command()
@click.argument("checkpoint", metavar="CKPT")
@_with(*_SOURCE, _flag("--tensors", help="List every tensor."), *_DISPLAY)
def inspect(checkpoint: str, **given: Any) -> None:
    """Say what a folder is, if it is whole, and what to run."""
    _answer(api.inspect, (checkpoint,), given)


@commands.command()
@click.argument("output", metavar="OUT")
@_with(
    option("--against", metavar="CKPT", help="Compare every tensor, and the logits, with this checkpoint."),
    *_SOURCE,
    option("--prompt", metavar="TEXT", help="With --against, also print a short greedy continuation."),
    _DEVICE,
    _STRICT,
    *_DISPLAY,
)
def verify(output: str, **given: Any) -> None:
    """Check an output against its checksums or its checkpoint."""
    _answer(api.verify, (output,), given)


@commands.command("prepare-resume")
@click.argument("checkpoint", metavar="CKPT")
@click.argument("out", required=False)
@_with(
    option("--for", "target", type=click.Choice(TARGETS), help="What will load it.  [default: what wrote it]"),
    _flag("--raw", help="Keep the module's own names, with no base."),
    _flag("--weights-only", help="Go on without the optimizer's state."),
    *_SOURCE,
    *_OUTPUT,
    _STRICT,
    *_DISPLAY,
)
def prepare_resume(checkpoint: str, **given: Any) -> None:
    """Write a checkpoint that other hardware can continue from.

    The output is resume/<checkpoint folder> unless OUT or -o names another.
    """
    _write(checkpoint, ResumeOptions, _with_output(given))


@commands.command()
@click.argument("output", metavar="OUT")
@click.argument("repo")
@_with(*_PUSH, *_DISPLAY)
def push(output: str, repo: str, **given: Any) -> None:
    """Upload a converted folder to the Hub, as one commit."""
    _answer(api.push, (output, repo), given)


def main() -> None:
    start(commands)
