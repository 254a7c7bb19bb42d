"""A `KeyMapping`: a table from a trainer's names to the model's. Built-in tables and `--names` files are both this."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdp_convert.errors import ModelError
from fsdp_convert.skeleton.key_mappings.patterns import Pattern, Reading, layer_of, prefixes_of, readings
from fsdp_convert.skeleton.key_mappings.transforms import TargetModel, Transform, setting


@dataclass(frozen=True, eq=False)
class Row:
    where: str  # its file and line
    sources: tuple[Pattern, ...]  # several, if a step joins them
    targets: tuple[Pattern, ...]  # several, if a step splits; none, if the tensor is left out
    steps: tuple[Transform, ...] = ()


class Match(NamedTuple):
    row: Row
    position: int  # among the row's sources
    values: dict[str, str]  # of the placeholders
    reading: Reading


class Rows:
    """Rows to look names up in. A name that is spelled out wins over a pattern, and an earlier row over a later."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._literal: dict[str, tuple[Row, int]] = {}
        self._patterns: list[tuple[Pattern, Row, int]] = []
        for row in rows:
            for position, source in enumerate(row.sources):
                if source.is_literal:
                    self._literal.setdefault(source.text, (row, position))
                else:
                    self._patterns.append((source, row, position))

    def find(self, name: str) -> Match | None:
        ways = readings(name)
        for reading in ways:
            if reading.name in self._literal:
                return Match(*self._literal[reading.name], {}, reading)
        for pattern, row, position in self._patterns:
            for reading in ways:
                if (values := pattern.match(reading.name)) is not None:
                    return Match(row, position, values, reading)
        return None


@dataclass(frozen=True)
class Family:
    """What a table does for some architectures. The same stored names can need other steps in another one."""

    model_types: tuple[str, ...] = ()  # empty for any
    model_has: Pattern | None = None  # a name that the model must have
    needs: tuple[str, ...] = ()  # settings that the config must not turn off
    rows: tuple[Row, ...] = ()  # these win over the table's
    then: tuple[str, ...] = ()  # built-in tables to apply to the result
    warning: str | None = None

    def suits(self, target: TargetModel) -> bool:
        return (
            (not self.model_types or target.model_type in self.model_types)
            and (self.model_has is None or any(self.model_has.match(name) is not None for name in target.names))
            and not any(setting(target.settings, name) is False for name in self.needs)
        )


@dataclass(frozen=True)
class KeyMapping:
    name: str  # the trainer's, or the file's
    rows: tuple[Row, ...] = ()
    signs: tuple[Pattern, ...] = ()  # names that only this trainer has
    families: tuple[Family, ...] = (Family(),)
    then: tuple[str, ...] = ()
    when: dict[str, tuple[str, ...]] = field(default_factory=dict)  # more tables, for settings that a run turned on
    treat_as: str | None = None  # the model type by which families are chosen, in place of the base's

    def family(self, target: TargetModel) -> Family:
        """The first family that suits the model. Shapes cannot show a wrong row order, so none is ever guessed."""
        if family := next((family for family in self.families if family.suits(target)), None):
            return family
        known = [kind for family in self.families for kind in family.model_types]
        needed = {name for family in self.families if target.model_type in family.model_types for name in family.needs}
        base = f"{target.model_type or 'of no model type'}{''.join(f' without {name}' for name in sorted(needed))}"
        raise ModelError(
            f"The tensors have {self.name}'s names, whose layout is known for {', '.join(known) or 'other models'}. "
            f"The base is {base}, and a wrong guess would give a wrong model of the right shapes. If --base is right, "
            "pass --names with a file that has your own rows, or `treat_as:` and a listed type that is laid out "
            "alike. --raw keeps the tensors under their own names."
        )

    def later_tables(self, target: TargetModel) -> list[str]:
        turned_on = (table for name, tables in self.when.items() if target.run.get(name) for table in tables)
        return [*self.family(target).then, *self.then, *turned_on]

    def all_rows(self) -> list[Row]:
        return [*self.rows, *(row for family in self.families for row in family.rows)]

    def prefixes(self, keys: Iterable[str]) -> list[str]:
        """The prefixes under which this table's names lie, one for each model. One key of each kind is enough.

        A table with signs is found by them alone. Any other is found where most of its rows match.
        """
        rows = Rows([Row("", (sign,), ()) for sign in self.signs] or self.all_rows())
        matched: dict[str, set[Row]] = defaultdict(set)
        for key in keys:
            finds = ((rows.find(key.removeprefix(prefix)), prefix) for prefix in reversed(prefixes_of(key)))
            for row, shortest in {found.row: prefix for found, prefix in finds if found}.items():
                matched[shortest].add(row)
        ranked = sorted(matched, key=lambda prefix: (-len(matched[prefix]), len(prefix)))
        if self.signs:
            return ranked
        # A short row such as `norm.weight` also matches deep inside layers, and those are not further models.
        others = (prefix for prefix in ranked[1:] if 2 * len(matched[prefix]) > len(matched[ranked[0]]))
        return [*ranked[:1], *(prefix for prefix in others if not layer_of(prefix))]
