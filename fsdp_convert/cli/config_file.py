"""`--config FILE`: a command's options from YAML. Flags win."""

import difflib
from pathlib import Path
from typing import Any

import click
import yaml
from click.core import ParameterSource

from fsdp_convert.messages import size_text
from fsdp_convert.options import Option

_UNSET = ("", "~", "null")
_MOST_BYTES = 200_000


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, so that a revision 1.10 stays what was typed, and a mapping as all of its pairs."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return tuple(self.construct_pairs(node, deep))


def read_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        context.default_map = _defaults(_entries(path), context)
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise click.UsageError(f"{path}: {error}", context) from error


def with_flags_winning(given: dict[str, Any], options: dict[str, Option]) -> dict[str, Any]:
    """Of options that exclude each other, one on the command line turns off those from the file."""
    source = click.get_current_context().get_parameter_source
    typed = {option.exclusive for name, option in options.items() if source(name) is ParameterSource.COMMANDLINE}
    return given | {
        name: option.default
        for name, option in options.items()
        if option.exclusive and option.exclusive in typed and source(name) is ParameterSource.DEFAULT_MAP
    }


def _entries(path: Path) -> tuple[tuple[Any, Any], ...]:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is larger than {size_text(_MOST_BYTES)}, which is too much for a list of options.")
    try:
        entries = yaml.load(data, Loader=_TextLoader) or ()
    except RecursionError:
        entries = None
    if not isinstance(entries, tuple) or not all(isinstance(key, str) for key, _ in entries):
        raise ValueError("it must hold lines of the form `option: value`.")
    return entries


def _spellings(command: click.Command) -> dict[str, click.Parameter]:
    return {
        spelling.lstrip("-"): option
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if option.expose_value and len(spelling) > len("-o")
    }


def _defaults(entries: tuple[tuple[str, Any], ...], context: click.Context) -> dict[str, Any]:
    options, defaults = _spellings(context.command), {}
    for key, value in entries:
        spelling = key.strip().lstrip("-").replace("_", "-").lower()
        if (option := options.get(spelling)) is None:
            raise ValueError(_unknown(spelling, context))
        if (name := str(option.name)) in defaults:
            raise ValueError(f"{spelling} is given twice.")
        try:
            defaults[name] = _value(value, option, f"--{spelling}" in option.secondary_opts)
        except click.BadParameter as error:
            raise ValueError(f"{spelling}: {error.message}") from error
    return {name: value for name, value in defaults.items() if value is not None}


def _value(given: Any, option: click.Parameter, is_opposite: bool) -> Any:
    """A list may stand for several arguments, or for a value that the command line writes with commas."""
    takes_several = option.nargs != 1 or option.multiple
    takes_list = takes_several or "," in (option.metavar or "")
    items = given if takes_list and isinstance(given, list) else [given]
    if not all(isinstance(item, str) for item in items):
        raise click.BadParameter(f"it takes a single value{', or a list of them' * takes_list}.")
    if (text := ",".join(items)) in _UNSET:
        return None
    if takes_several:
        return items
    value = option.type.convert(text, option, None)
    return not value if is_opposite else value


def _unknown(spelling: str, context: click.Context) -> str:
    commands = getattr(context.find_root().command, "commands", {})
    if owner := next((name for name, command in commands.items() if spelling in _spellings(command)), None):
        return f"{spelling!r} is an option of {owner}, not of {context.command.name}."
    nearest = difflib.get_close_matches(spelling, _spellings(context.command), n=1, cutoff=0.0)[0]
    return f"there is no option {spelling!r}. Did you mean {nearest!r}?"
