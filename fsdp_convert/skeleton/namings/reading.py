"""Reading a table of names from YAML, with errors that give the file and the line."""

import difflib
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

import yaml

from fsdp_convert.errors import UsageError
from fsdp_convert.messages import size_text
from fsdp_convert.skeleton.namings.naming import Family, Naming, Row
from fsdp_convert.skeleton.namings.patterns import Pattern
from fsdp_convert.skeleton.namings.steps import OPERATIONS, Step

MAX_BYTES = 1_000_000
MAX_PATTERNS = 500  # every stored name may be tried against each
MAX_ITEMS = 32  # in any list

TABLES = {file.stem: file for file in sorted((Path(__file__).parent / "tables").glob("*.yaml"))}

_STEP = re.compile(r"(\w+?)\s*(?:\(\s*(\d)\s*\))?", re.ASCII)
_QUOTE = 'Put names that have {placeholders} in quotes, as in "layers.{n}.wq": "model.layers.{n}.self_attn.q_proj".'


@cache
def built_in(name: str) -> Naming:
    return read_naming(TABLES[name])


def read_naming(path: Path) -> Naming:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--names {path} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {size_text(MAX_BYTES)}. Write {{n}} for the parts that repeat.")
    try:
        # Nodes know their lines, keep every value as text, and show a key that is given twice.
        root = yaml.compose(data, Loader=yaml.BaseLoader)
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply to be a table of names.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}\nIndent with spaces. {_QUOTE}") from error
    if root is None:
        raise UsageError(f"{path} is empty. It needs `names:`, and under that lines of the form `stored: model's`.")
    return _Reader(path).naming(root)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.patterns_left = path, MAX_PATTERNS

    def where(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def error(self, node: yaml.Node, text: str) -> UsageError:
        return UsageError(f"{self.where(node)}: {text.removesuffix('.')}.")

    def text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
            raise self.error(node, f"a name or a word is expected here. {_QUOTE}")
        return str(node.value).strip()

    def word(self, node: yaml.Node, word: str, known: Collection[str], noun: str) -> str:
        if word not in known:
            listed = ", ".join(difflib.get_close_matches(word, known, n=len(known), cutoff=0))
            raise self.error(node, f"there is no {noun} {word[:80]!r}. The choices, nearest first: {listed}")
        return word

    def items(self, node: yaml.Node | None) -> list[yaml.Node]:
        """A list, or one value that stands for a list of one."""
        items = [] if node is None else node.value if isinstance(node, yaml.SequenceNode) else [node]
        if len(items) > MAX_ITEMS:
            raise self.error(items[0], f"a list may have {MAX_ITEMS} items")
        return items

    def pairs(self, node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, "indented lines of the form `key: value` are expected here")
        seen: set[str] = set()
        for key, _ in node.value:
            if (text := self.text(key)) in seen:
                raise self.error(key, f"{text[:200]} is given twice")
            seen.add(text)
        return list(node.value)

    def fields(self, node: yaml.Node, *known: str) -> dict[str, yaml.Node]:
        return {self.word(key, self.text(key), known, "key"): value for key, value in self.pairs(node)}

    def texts(self, node: yaml.Node | None) -> tuple[str, ...]:
        return tuple(map(self.text, self.items(node)))

    def tables(self, node: yaml.Node | None) -> tuple[str, ...]:
        return tuple(self.word(item, self.text(item), TABLES, "built-in table") for item in self.items(node))

    def pattern(self, node: yaml.Node, text: str | None = None) -> Pattern:
        try:
            return Pattern(self.text(node) if text is None else text.strip())
        except ValueError as error:
            raise self.error(node, str(error)) from error

    def step(self, node: yaml.Node) -> Step:
        found = _STEP.fullmatch(text := self.text(node))
        name = self.word(node, found[1] if found else text, OPERATIONS, "step")
        if not found or found[2] is None:
            return Step(name)
        if not OPERATIONS[name].takes_dim:
            raise self.error(node, f"{name} takes no dimension")
        return Step(name, int(found[2]))

    def row(self, key: yaml.Node, value: yaml.Node) -> Row:
        sources = tuple(self.pattern(key, text) for text in self.text(key).split("+"))
        self.patterns_left -= sum(not source.is_literal for source in sources)
        if self.patterns_left < 0:
            raise self.error(key, f"a table may have {MAX_PATTERNS} names with placeholders")
        if isinstance(value, yaml.ScalarNode) and value.value in ("null", "~"):
            return Row(self.where(key), sources, ())
        fields = self.fields(value, "to", "steps") if isinstance(value, yaml.MappingNode) else {"to": value}
        targets = tuple(map(self.pattern, self.items(fields.get("to")))) or sources[:1]
        steps = tuple(map(self.step, self.items(fields.get("steps"))))
        if any(target.has_choices for target in targets):
            raise self.error(value, "the model's name cannot have a choice such as (a|b)")
        if not steps and len(sources) + len(targets) > 2:
            raise self.error(key, "a row with several names on one side needs a step that joins or splits")
        unknown = {name for target in targets for name in target.placeholders} - sources[0].placeholders
        if unknown and (len(unknown) + len(targets) > 2 or "unstack" not in (step.name for step in steps)):
            raise self.error(value, f"{{{min(unknown)}}} is not in the stored name, and only unstack can number one")
        if any(source.placeholders != sources[0].placeholders for source in sources):
            raise self.error(key, "names that are joined must have the same placeholders")
        return Row(self.where(key), sources, targets, steps)

    def rows(self, node: yaml.Node | None) -> tuple[Row, ...]:
        return () if node is None else tuple(self.row(key, value) for key, value in self.pairs(node))

    def family(self, node: yaml.Node) -> Family:
        fields = self.fields(node, "model_types", "model_has", "needs", "names", "then", "warning")
        return Family(
            model_types=self.texts(fields.get("model_types")),
            model_has=self.pattern(fields["model_has"]) if "model_has" in fields else None,
            needs=self.texts(fields.get("needs")),
            rows=self.rows(fields.get("names")),
            then=self.tables(fields.get("then")),
            warning=self.text(fields["warning"]) if "warning" in fields else None,
        )

    def naming(self, node: yaml.Node) -> Naming:
        fields = self.fields(node, "names", "then", "treat_as", "trainer", "signs", "families")
        return Naming(
            name=self.text(fields["trainer"]) if "trainer" in fields else str(self.path),
            rows=self.rows(fields.get("names")),
            signs=tuple(map(self.pattern, self.items(fields.get("signs")))),
            families=tuple(map(self.family, self.items(fields.get("families")))) or (Family(),),
            then=self.tables(fields.get("then")),
            treat_as=self.text(fields["treat_as"]) if "treat_as" in fields else None,
        )
