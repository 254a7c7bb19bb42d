"""The public names, arguments, flags and JSON fields, as data. `python -m tests.release.surface` prints them."""

import dataclasses
import inspect
import json

import fsdp_convert
from fsdp_convert.cli.commands import commands


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        f"{position}" if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name: {
            "kind": parameter.kind.name,
            "position": position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None,
            "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
        }
        for position, parameter in enumerate(parameters)
    }


def _described(value):
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        return {"arguments": _arguments(value)}
    return {"bases": {base.__name__: True for base in value.__mro__}} if inspect.isclass(value) else {}


def _flags(command):
    return {
        spelling: {"takes a value": not option.is_flag}
        for option in command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if spelling.startswith("-")
    }


def surface():
    """A report's arguments are also its JSON fields."""
    return {
        "names": {name: _described(getattr(fsdp_convert, name)) for name in fsdp_convert.__all__},
        "commands": {name: _flags(command) for name, command in commands.commands.items()},
    }


if __name__ == "__main__":
    print(json.dumps(surface(), separators=(",", ":")))
