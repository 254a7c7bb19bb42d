"""`--config FILE`: a command's options from YAML. Flags win."""

import difflib
from pathlib import Path
from typing import Any

import click
import yaml


def _defaults(document: dict[Any, Any], options: dict[str, click.Parameter]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, text in document.items():
        spelling = str(key).strip().lstrip("-").replace("_", "-").lower()
        if spelling not in options:
            nearest = difflib.get_close_matches(spelling, options, n=1, cutoff=0.0)[0]
            raise ValueError(f"there is no option {key!r}. Did you mean {nearest!r}?")
        option = options[spelling]
        if isinstance(text, list) and spelling == "step":
            text = ",".join(map(str, text))
        if not isinstance(text, str):
            raise ValueError(f"{key} must be a single value.")
        if option.name in defaults:
            raise ValueError(f"{key} is given twice.")
        if text not in ("", "~", "null"):
            is_opposite = f"--{spelling}" in option.secondary_opts
            defaults[str(option.name)] = not click.BOOL.convert(text, option, None) if is_opposite else text
    return defaults


def read_config(context: click.Context, own: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    options = {
        spelling.lstrip("-").lower(): option
        for option in context.command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if option is not own and not (spelling.startswith("-") and len(spelling) == 2)
    }
    try:
        # The base loader keeps every value as text, so that a revision such as 1.10 or 0123 stays what was typed.
        node = yaml.compose(path.read_bytes(), Loader=yaml.BaseLoader)
        document = yaml.load(path.read_bytes(), Loader=yaml.BaseLoader) or {}
        if not isinstance(document, dict):
            raise ValueError("it must hold lines of the form `option: value`.")
        keys = [key.value for key, _ in node.value] if node and document else []
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{repeated[0]} is given twice.")
        context.default_map = _defaults(document, options)
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise click.UsageError(f"{path}: {error}", context) from error
