"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import option

from fsdp_convert.cli.config_file import read_config
from fsdp_convert.options import DEVICES, DTYPES, LEVELS, SHORT_DTYPES
from fsdp_convert.version import VERSION

Decorator = Callable[[Any], Any]


def flag(*names: str, help: str) -> Decorator:
    return option(*names, is_flag=True, help=help)


SOURCE = [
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
    flag("--frozen-from-base", help="Take the parameters that the checkpoint lacks from the base."),
    flag("--trust-remote-code", help="Run the base repo's own Python files."),
]
DEVICE = option("--device", type=click.Choice(DEVICES), default="auto", help="Where verification runs the model.")
STRICT = flag("--strict", help="Refuse on any warning, and any check that cannot run.")
THREADS = option("--threads", type=int, metavar="N", help="Reads in flight.  [default: as the storage needs]")
SHOW_VERSION = click.version_option(VERSION, prog_name="fsdp-convert")
OUTPUT = [
    option("-o", "--output", metavar="DIR|URL", help="Where to write. With several steps, one folder each inside it."),
    flag("--overwrite", help="Replace an existing output, once the new one is verified."),
    flag("--skip-existing", help="Keep an output that is this checkpoint with these options."),
    option("--tokenizer", metavar="ID|DIR", help="The one to ship.  [default: the checkpoint's, else the base's]"),
    THREADS,
    flag("--dry-run", help="Plan and print, but write nothing."),
]
PUSH = [
    option("--private/--public", default=None, help="For a new repo.  [default: private]"),
    option("--branch", metavar="B", help="The branch to push to. Several steps each get their own."),
]
DISPLAY = [
    option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=read_config,
        is_eager=True,
        expose_value=False,
        help="These options from a YAML file; flags win.",
    ),
    flag("--json", "as_json", help="Print one JSON object for each output, and nothing else."),
    flag("-q", "--quiet", help="Print only warnings and errors."),
    flag("-v", "--verbose", help="Print each stage, and tracebacks."),
    SHOW_VERSION,
]


CONVERT = [
    *SOURCE,
    flag("--peft", help="Write the adapter. That is the default if there is one; with this, none is an error."),
    flag("--merge", help="Write the full model, with the adapter merged in."),
    flag("--raw", help="Consolidate the tensors under their own names, with no base."),
    *OUTPUT,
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
    DEVICE,
    STRICT,
    option("--push-to-hub", metavar="REPO", help="Upload the verified output."),
    *PUSH,
    *DISPLAY,
]


def with_options(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for add in reversed(options):
            command = add(command)
        return command

    return decorate
