"""Reading a table of names from YAML, with errors that name the file and the row."""

import difflib
import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from fsdp_convert.errors import UsageError
from fsdp_convert.messages import counted, size_text, some
from fsdp_convert.skeleton.key_mappings.mapping import Family, KeyMapping, Row
from fsdp_convert.skeleton.key_mappings.patterns import Pattern
from fsdp_convert.skeleton.key_mappings.transforms import OPERATIONS, Transform

MAX_BYTES = 1_000_000
MAX_PATTERNS = 500  # every stored name may be tried against each
MAX_ITEMS = 32  # in any list

TABLES = {file.stem: file for file in sorted((Path(__file__).parent / "tables").glob("*.yaml"))}

_STEP = re.compile(r"(\w+?)\s*(?:\(\s*(\d)\s*\))?", re.ASCII)
_QUOTE = 'Put names that have {placeholders} in quotes, as in "layers.{n}.wq": "model.layers.{n}.self_attn.q_proj"'


class _Loader(yaml.BaseLoader):
    """Keeps every value as text, and refuses a key that is given twice, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        counts = Counter(key.value.strip() for key, _ in node.value)
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise ValueError(f"{repeated[0][:200]} is given twice")
        return mapping


@cache
def built_in(name: str) -> KeyMapping:
    return read_mapping(TABLES[name])


def read_mapping(path: Path) -> KeyMapping:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--names {path} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {size_text(MAX_BYTES)}. Write {{n}} for the parts that repeat.")
    try:
        return _key_mapping(yaml.load(data, Loader=_Loader), path)
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply to be a table of names.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}\nIndent with spaces. {_QUOTE}.") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from error


def _key_mapping(document: Any, path: Path) -> KeyMapping:
    if document is None:
        raise ValueError("it is empty. It needs `names:`, and under that lines of the form `stored: model's`")
    fields = _fields(document, "names", "then", "when", "treat_as", "trainer", "signs", "families")
    listed = _list(fields, "families")
    families = [_fields(item, "model_types", "model_has", "needs", "names", "then", "warning") for item in listed]
    keys = [key for table in (fields, *families) for key in _mapping(table.get("names", {}))]
    if sum(not set(name).isdisjoint("{(") for key in keys for name in key.split("+")) > MAX_PATTERNS:
        raise ValueError(f"a table may have {MAX_PATTERNS} names with placeholders")
    return KeyMapping(
        name=_text(fields.get("trainer", str(path))),
        rows=_rows(fields, path),
        signs=tuple(map(Pattern, _texts(fields, "signs"))),
        families=tuple(_family(family, path) for family in families) or (Family(),),
        then=_tables(fields),
        when={name: _tables(fields["when"], name) for name in _mapping(fields.get("when", {}))},
        treat_as=_text(fields["treat_as"]) if "treat_as" in fields else None,
    )


def _family(fields: dict[str, Any], path: Path) -> Family:
    return Family(
        model_types=_texts(fields, "model_types"),
        model_has=Pattern(_text(fields["model_has"])) if "model_has" in fields else None,
        needs=_texts(fields, "needs"),
        rows=_rows(fields, path),
        then=_tables(fields),
        warning=_text(fields["warning"]) if "warning" in fields else None,
    )


def _rows(fields: dict[str, Any], path: Path) -> tuple[Row, ...]:
    names, rows = fields.get("names", {}), []
    if blank := [key for key, value in names.items() if value == ""]:
        raise ValueError(
            f"{counted(len(blank), 'row')} left blank: {some(blank, 12)}. Give each its name in the model, or null to "
            "leave it out"
        )
    for key, value in names.items():
        try:
            rows.append(_row(key, value, f"{path}, row {key}"))
        except ValueError as error:
            raise ValueError(f"in the row for {key[:200]}, {error}") from error
    return tuple(rows)


def _row(key: str, value: Any, where: str) -> Row:
    sources = tuple(Pattern(name.strip()) for name in key.split("+"))
    if value in ("null", "~"):
        return Row(where, sources, ())
    fields = _fields(value, "to", "steps") if isinstance(value, dict) else {"to": value}
    targets = tuple(map(Pattern, _texts(fields, "to"))) or sources[:1]
    steps = tuple(map(_step, _texts(fields, "steps")))
    if any(target.has_choices for target in targets):
        raise ValueError("the model's name cannot have a choice such as (a|b)")
    if not steps and len(sources) + len(targets) > 2:
        raise ValueError("several names on one side need a step that joins or splits")
    unknown = {name for target in targets for name in target.placeholders} - sources[0].placeholders
    if unknown and (len(unknown) + len(targets) > 2 or "unstack" not in (step.name for step in steps)):
        raise ValueError(f"{{{min(unknown)}}} is not in the stored name, and only unstack can number one")
    if any(source.placeholders != sources[0].placeholders for source in sources):
        raise ValueError("names that are joined must have the same placeholders")
    return Row(where, sources, targets, steps)


def _step(text: str) -> Transform:
    found = _STEP.fullmatch(text)
    name, dim = found.groups() if found else (text, None)
    operation = OPERATIONS[_known(name, OPERATIONS, "step")]
    if dim and not operation.takes_dim:
        raise ValueError(f"{name} takes no dimension")
    return Transform(name, int(dim or 0))


def _tables(fields: dict[str, Any], key: str = "then") -> tuple[str, ...]:
    return tuple(_known(name, TABLES, "built-in table") for name in _texts(fields, key))


def _known(word: str, choices: Collection[str], noun: str) -> str:
    if word not in choices:
        listed = ", ".join(difflib.get_close_matches(word[:80], choices, n=len(choices), cutoff=0))
        raise ValueError(f"there is no {noun} {word[:80]!r}. The choices, nearest first: {listed}")
    return word


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("indented lines of the form `key: value` are expected")
    return value


def _fields(value: Any, *keys: str) -> dict[str, Any]:
    return {_known(key.strip(), keys, "key"): item for key, item in _mapping(value).items()}


def _list(fields: dict[str, Any], key: str) -> list[Any]:
    """One value stands for a list of one."""
    value = fields.get(key, [])
    if isinstance(value, list) and len(value) > MAX_ITEMS:
        raise ValueError(f"{key} may list {MAX_ITEMS} items")
    return value if isinstance(value, list) else [value]


def _texts(fields: dict[str, Any], key: str) -> tuple[str, ...]:
    return tuple(map(_text, _list(fields, key)))


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a name or a word is expected. {_QUOTE}")
    return value.strip()
