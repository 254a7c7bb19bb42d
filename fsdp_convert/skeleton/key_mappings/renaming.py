"""Choosing the tables that fit a checkpoint, and applying them. Every result is a lazy view, so nothing is read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_convert.checkpoint.skip_reasons import SkippedTensors, SkipReason
from fsdp_convert.checkpoint.training_state import may_be_state
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import counted, some
from fsdp_convert.options import StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.key_mappings.mapping import KeyMapping, Match, Row, Rows
from fsdp_convert.skeleton.key_mappings.patterns import layer_of, numbers_in, one_of_each_kind
from fsdp_convert.skeleton.key_mappings.reading import TABLES, built_in, read_mapping
from fsdp_convert.skeleton.key_mappings.transforms import OPERATIONS, TargetModel, setting
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy


class Named(NamedTuple):
    tensor: Lazy
    key: str  # the stored tensor that it came from, or the first of them
    is_renamed: bool = False


class _Member(NamedTuple):
    name: str
    named: Named
    match: Match


def _by_name(pairs: Iterable[tuple[str, Named]]) -> dict[str, Named]:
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

    target: TargetModel
    notes: Notes
    left_out: list[str] = field(default_factory=list)  # the stored keys that a row maps to null
    moved_layers: set[str] = field(default_factory=set)  # the stored layers that the model calls otherwise
    used_rows: set[Row] = field(default_factory=set)

    def apply(self, mapping: KeyMapping, prefixes: list[str], tensors: dict[str, Named]) -> dict[str, Named]:
        """Apply a table, and then the tables that it names, to the model under each prefix."""
        family, longest_first = mapping.family(self.target), sorted(prefixes, key=len, reverse=True)
        if family.warning:
            self.notes.add("warning", "untested-family", family.warning)
        models: dict[str | None, dict[str, Named]] = defaultdict(dict)
        for name, named in tensors.items():
            models[next((prefix for prefix in longest_first if name.startswith(prefix)), None)][name] = named
        rows, results = Rows([*family.rows, *mapping.rows]), []
        for prefix, model in models.items():
            if prefix is not None:
                model = _by_name(self._renamed(model, rows, prefix))
                for table in mapping.later_tables(self.target):
                    model = self.apply(built_in(table), [prefix], model)
            results += list(model.items())
        return _by_name(results)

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


def _convert(members: list[_Member], target: TargetModel) -> Iterator[tuple[str, Lazy]]:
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


def _run(tensors: list[Lazy], row: Row, target: TargetModel) -> list[Lazy]:
    for step in row.steps:
        tensors = step.apply(tensors, len(row.targets), target)
    return tensors


def _adapter_parts(tensors: list[Lazy], row: Row, part: str, target: TargetModel) -> list[Lazy]:
    """LoRA's B has the weight's rows, and so takes its steps. The pieces of a split weight all share its A."""
    if not row.steps:
        return tensors
    columns = tensors[0].shape[-1:]
    if len(tensors) == 1 and all(OPERATIONS[step.name].suits_lora for step in row.steps):
        parts = tensors * len(row.targets) if part.startswith(".lora_A") else _run(tensors, row, target)
        if part.startswith(".lora_magnitude") or all(tensor.shape[1:] == columns for tensor in parts):
            return parts
    raise ValueError("LoRA is converted only where a weight's rows are split or reordered. Merge it in the trainer")


def apply_mapping(
    tensors: dict[str, Lazy],
    settings: Any,
    shapes: Mapping[str, Shape],
    file: StrPath | None,
    skipped: SkippedTensors,
    notes: Notes,
    run: Mapping[str, Any] | None = None,
) -> dict[str, Lazy]:
    """Give stored tensors the model's names and layouts: by the user's table, and the rest by their trainer's.

    `settings` is the model's parsed config, `shapes` its state dict's, `file` the user's --names, and `run` the
    trainer's own settings. Each tensor is either the source of a result or skipped. One that no table names keeps its
    name.
    """
    own = None if file is None else read_mapping(Path(file))
    text_settings = setting(settings, "text_config") or settings
    model_type = (own and own.treat_as) or setting(text_settings, "model_type")
    target = TargetModel(text_settings, one_of_each_kind(shapes), model_type, run or {})
    renaming = Renaming(target, notes)
    named = {key: Named(tensor, key) for key, tensor in tensors.items()}
    if own:
        named = renaming.apply(own, own.prefixes(one_of_each_kind(named)) or [""], named)
        _report_unused_rows(own, renaming)
        _report_unapplied_settings(own, renaming)
    named = _apply_built_in(named, renaming)
    _refuse_unknown([key for key, item in named.items() if not item.is_renamed], renaming)
    skipped.add((tensors[key] for key in renaming.left_out), SkipReason.NOT_SELECTED)
    places = {key: place for place, key in enumerate(tensors)}
    in_stored_order = sorted(named, key=lambda name: places[named[name].key])
    return {name: named[name].tensor for name in in_stored_order}


def _apply_built_in(tensors: dict[str, Named], renaming: Renaming) -> dict[str, Named]:
    """Apply the table of the trainer whose signs are found, if any, to the tensors that are not renamed yet."""
    rest, target = {key: named for key, named in tensors.items() if not named.is_renamed}, renaming.target
    kinds = one_of_each_kind(rest)
    for mapping in map(built_in, TABLES):
        # A model that has a trainer's names itself, as InternLM2 has torchtitan's, needs no renaming.
        if not mapping.signs or not (prefixes := mapping.prefixes(kinds)) or mapping.prefixes(target.names):
            continue
        is_side_module = 2 * sum(key.startswith(tuple(prefixes)) for key in rest) < len(rest)
        if is_side_module and not any(family.suits(target) for family in mapping.families):
            continue
        done = [(name, named) for name, named in tensors.items() if named.is_renamed]
        renaming.notes.add(
            "note", "names-mapped", f"converted from {mapping.name}'s names and layout for {target.model_type}"
        )
        return _by_name([*done, *renaming.apply(mapping, prefixes, rest).items()])
    return tensors


def _report_unused_rows(mapping: KeyMapping, renaming: Renaming) -> None:
    family = mapping.family(renaming.target)
    rows = [*family.rows, *mapping.rows]
    for table in (*family.then, *mapping.then):
        if renaming.used_rows.isdisjoint(built_in(table).all_rows()):
            renaming.notes.add(
                "warning", "unused-table", f"{mapping.name} asks for {table}, which matches no tensor and did nothing"
            )
    if unused := [row.sources[0].text for row in rows if row not in renaming.used_rows]:
        # A row with steps that misses its tensors can leave them with the right names and the wrong layout.
        matters = len(unused) == len(rows) or any(row.steps and row not in renaming.used_rows for row in rows)
        text = f"no tensor matches {counted(len(unused), 'row')} of {mapping.name}: {some(unused)}"
        renaming.notes.add("warning" if matters else "note", "unused-rows", text)


def _report_unapplied_settings(own: KeyMapping, renaming: Renaming) -> None:
    """A built-in table, and what it does for a setting, passes over the tensors that the user's rows have named."""
    settings = [name for table in TABLES for name in built_in(table).when if renaming.target.run.get(name)]
    unapplied = [name for name in settings if name not in own.when]
    if unapplied and any(row.targets for row in renaming.used_rows):
        text = f"the run has {some(unapplied)}, which is not undone for the tensors that {own.name} renames"
        renaming.notes.add("warning", "setting-unapplied", f"{text}. Say under `when:` which tables undo it, or []")


def _refuse_unknown(keys: list[str], renaming: Renaming) -> None:
    """A tensor that stayed behind when its layer was renamed would pass for one that lies outside the model."""
    behind = [key for key in keys if layer_of(key) in renaming.moved_layers]
    if unknown := [key for key in behind if not may_be_state(key)]:
        raise ModelError(
            f"No table of names has a row for {counted(len(unknown), 'tensor')} inside the model's layers: "
            f"{some(unknown)}. The model would compute something else without them. With --names, give each its name "
            "in the model, or null to leave it out. --raw keeps all tensors under their own names."
        )
