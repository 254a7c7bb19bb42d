"""`--config FILE`: a command's options from YAML. Flags win."""

import difflib
from pathlib import Path
from typing import Any

import click
import yaml
from click.core import ParameterSource

_UNSET = ("", "~", "null")


def read_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        context.default_map = _defaults(_entries(path), context)
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise click.UsageError(f"{path}: {error}", context) from error


def with_flags_winning(given: dict[str, Any], exclusive: tuple[str, ...]) -> dict[str, Any]:
    """Of switches that exclude each other, one on the command line turns off those from the file."""
    source = click.get_current_context().get_parameter_source
    from_file = [name for name in exclusive if source(name) is ParameterSource.DEFAULT_MAP]
    is_overruled = any(source(name) is ParameterSource.COMMANDLINE for name in exclusive)
    return given | dict.fromkeys(from_file if is_overruled else (), False)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Nodes keep every value as text, so that a revision such as 1.10 or 0123 stays what was typed."""
    with path.open("rb") as file:
        root = yaml.compose(file, Loader=yaml.BaseLoader)
    if root is not None and root.value and not isinstance(root, yaml.MappingNode):
        raise ValueError("it must hold lines of the form `option: value`.")
    return list(root.value) if root else []


def _spellings(command: click.Command) -> dict[str, click.Parameter]:
    return {
        spelling.lstrip("-"): option
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if option.expose_value and len(spelling) > len("-o")
    }


def _defaults(entries: list[tuple[yaml.Node, yaml.Node]], context: click.Context) -> dict[str, Any]:
    options, defaults = _spellings(context.command), {}
    for key, value in entries:
        where = f"line {key.start_mark.line + 1}"
        spelling = str(key.value).strip().lstrip("-").replace("_", "-").lower()
        if (option := options.get(spelling)) is None:
            raise ValueError(f"{where}: {_unknown(spelling, context)}")
        if (name := str(option.name)) in defaults:
            raise ValueError(f"{where}: {spelling} is given twice.")
        try:
            defaults[name] = _value(value, option, f"--{spelling}" in option.secondary_opts)
        except click.BadParameter as error:
            raise ValueError(f"{where}: {spelling}: {error.message}") from error
    return {name: value for name, value in defaults.items() if value is not None}


def _value(node: yaml.Node, option: click.Parameter, is_opposite: bool) -> Any:
    items = node.value if isinstance(node, yaml.SequenceNode) and option.name == "step" else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise click.BadParameter("it takes a single value.")
    if (text := ",".join(item.value for item in items)) in _UNSET:
        return None
    value = option.type.convert(text, option, None)
    return not value if is_opposite else value


def _unknown(spelling: str, context: click.Context) -> str:
    commands = getattr(context.find_root().command, "commands", {})
    if owner := next((name for name, command in commands.items() if spelling in _spellings(command)), None):
        return f"{spelling!r} is an option of {owner}, not of {context.command.name}."
    nearest = difflib.get_close_matches(spelling, _spellings(context.command), n=1, cutoff=0.0)[0]
    return f"there is no option {spelling!r}. Did you mean {nearest!r}?"
