"""Applying a table's rows to tensors. Every result is a lazy view, so nothing is read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdp_convert.errors import ModelError
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.namings.naming import Match, Naming, Row, Rows
from fsdp_convert.skeleton.namings.patterns import layer_of, numbers_in
from fsdp_convert.skeleton.namings.reading import built_in
from fsdp_convert.skeleton.namings.steps import OPERATIONS, Target
from fsdp_convert.tensors.lazy import Lazy


class Named(NamedTuple):
    tensor: Lazy
    key: str  # the stored tensor that it came from, or the first of them
    is_renamed: bool = False


class _Member(NamedTuple):
    name: str
    named: Named
    match: Match


def by_name(pairs: Iterable[tuple[str, Named]]) -> dict[str, Named]:
    """A dict in which no tensor has overwritten another."""
    result: dict[str, Named] = {}
    for name, named in pairs:
        if name in result:
            raise ModelError(
                f"{result[name].key} and {named.key} would both be called {name}. With --names, give one of them "
                "another name, or null to leave it out."
            )
        result[name] = named
    return result


@dataclass
class Renaming:
    """Applies tables for one model, and records what they did."""

    target: Target
    notes: Notes
    left_out: list[str] = field(default_factory=list)  # the stored keys that a row maps to null
    moved_layers: set[str] = field(default_factory=set)  # the stored layers that the model calls otherwise
    used_rows: set[Row] = field(default_factory=set)

    def apply(self, naming: Naming, prefixes: list[str], tensors: dict[str, Named]) -> dict[str, Named]:
        """Apply a table, and then the tables that it names, to the model under each prefix."""
        family, longest_first = naming.family(self.target), sorted(prefixes, key=len, reverse=True)
        if family.warning:
            self.notes.add("warning", "untested-family", family.warning)
        models: dict[str | None, dict[str, Named]] = defaultdict(dict)
        for name, named in tensors.items():
            models[next((prefix for prefix in longest_first if name.startswith(prefix)), None)][name] = named
        rows, results = Rows([*family.rows, *naming.rows]), []
        for prefix, model in models.items():
            if prefix is not None:
                model = by_name(self._renamed(model, rows, prefix))
                for table in (*family.then, *naming.then):
                    model = self.apply(built_in(table), [prefix], model)
            results += list(model.items())
        return by_name(results)

    def _renamed(self, tensors: dict[str, Named], rows: Rows, prefix: str) -> Iterator[tuple[str, Named]]:
        groups: dict[tuple[object, ...], list[_Member]] = defaultdict(list)
        for name, named in tensors.items():
            if not (match := rows.find(name.removeprefix(prefix))):
                yield name, named
                continue
            self.used_rows.add(match.row)
            if match.row.targets:
                results = (pattern.fill(match.values) for pattern in match.row.targets)
                groups[(match.row, match.reading.part, *results)].append(_Member(name, named, match))
            else:
                self.left_out.append(named.key)
        for members in groups.values():
            members.sort(key=lambda member: (member.match.position, _numbers(member.match), member.name))
            first = members[0]
            try:
                made = list(_convert(members, self.target))
            except ValueError as error:
                listed = some((f"{member.named.key} {list(member.named.tensor.shape)}" for member in members), 3)
                raise ModelError(
                    f"{listed} cannot be converted: {error} ({first.match.row.where}). Check that --base is the "
                    "model that was trained, or give another row with --names."
                ) from error
            if layer_of(first.name) not in ("", layer_of(prefix + made[0][0])):
                self.moved_layers.add(layer_of(first.name))
            yield from ((prefix + name, Named(tensor, first.named.key, True)) for name, tensor in made)


def _numbers(match: Match) -> tuple[int, ...]:
    return numbers_in(".".join(match.values.values()))


def _convert(members: list[_Member], target: Target) -> Iterator[tuple[str, Lazy]]:
    """The model's tensors that one row makes of the stored tensors that it gathers."""
    row, _, values, reading = members[0].match
    tensors, positions = [member.named.tensor for member in members], [member.match.position for member in members]
    if absent := [source.fill(values) for position, source in enumerate(row.sources) if position not in positions]:
        raise ValueError(f"it is joined with {some(absent)}, which the checkpoint lacks")
    if reading.part.startswith(".lora_"):
        tensors = _adapter_parts(tensors, row, reading.part, target)
    else:
        tensors = _run(tensors, row, target)
    if unknown := row.targets[0].placeholders - values.keys():
        names = [row.targets[0].fill(values | {min(unknown): str(index)}) for index in range(len(tensors))]
    else:
        names = [pattern.fill(values) for pattern in row.targets]
    if not tensors or len(names) != len(tensors):
        raise ValueError(f"the row gives {counted(len(tensors), 'tensor')} for {some(names)}")
    for name, tensor in zip(names, tensors):
        if not name.endswith(reading.ending):
            raise ValueError(f"{name} is not a linear layer's weight, and LoRA is converted only on those")
        yield name.removesuffix(reading.ending) + reading.part, tensor


def _run(tensors: list[Lazy], row: Row, target: Target) -> list[Lazy]:
    for step in row.steps:
        tensors = step.apply(tensors, len(row.targets), target)
    return tensors


def _adapter_parts(tensors: list[Lazy], row: Row, part: str, target: Target) -> list[Lazy]:
    """LoRA's B has the weight's rows, and so takes its steps. The pieces of a split weight all share its A."""
    if not row.steps:
        return tensors
    columns = tensors[0].shape[-1:]
    if len(tensors) == 1 and all(OPERATIONS[step.name].suits_lora for step in row.steps):
        parts = tensors * len(row.targets) if part.startswith(".lora_A") else _run(tensors, row, target)
        if part.startswith(".lora_magnitude") or all(tensor.shape[1:] == columns for tensor in parts):
            return parts
    raise ValueError("LoRA is converted only where a weight's rows are split or reordered. Merge it in the trainer")
