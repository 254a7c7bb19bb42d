"""Choosing the naming that fits a checkpoint, and applying it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.fates import Fates, Reason
from fsdp_convert.checkpoint.tensor_names import may_be_state
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import counted, some
from fsdp_convert.options import StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.namings.naming import Naming
from fsdp_convert.skeleton.namings.patterns import layer_of, one_of_each_kind
from fsdp_convert.skeleton.namings.reading import TABLES, built_in, read_naming
from fsdp_convert.skeleton.namings.renaming import Named, Renaming, by_name
from fsdp_convert.skeleton.namings.steps import Target, setting
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy


def apply_naming(
    tensors: dict[str, Lazy],
    settings: Any,
    shapes: Mapping[str, Shape],
    file: StrPath | None,
    skipped: Fates,
    notes: Notes,
) -> dict[str, Lazy]:
    """Give stored tensors the model's names and layouts: by the user's table, and the rest by their trainer's.

    `settings` is the model's parsed config, `shapes` its state dict's, and `file` the user's --names. Each tensor
    is either the source of a result or skipped. One that no table names keeps its name.
    """
    own = None if file is None else read_naming(Path(file))
    text_settings = setting(settings, "text_config") or settings
    model_type = (own and own.treat_as) or setting(text_settings, "model_type")
    target = Target(text_settings, one_of_each_kind(shapes), model_type)
    renaming = Renaming(target, notes)
    named = {key: Named(tensor, key) for key, tensor in tensors.items()}
    if own:
        named = renaming.apply(own, own.prefixes(one_of_each_kind(named)) or [""], named)
        _report_unused_rows(own, renaming)
    named = _apply_built_in(named, renaming)
    _refuse_unknown([key for key, item in named.items() if not item.is_renamed], renaming)
    skipped.add((tensors[key] for key in renaming.left_out), Reason.NOT_SELECTED)
    places = {key: place for place, key in enumerate(tensors)}
    in_stored_order = sorted(named, key=lambda name: places[named[name].key])
    return {name: named[name].tensor for name in in_stored_order}


def _apply_built_in(tensors: dict[str, Named], renaming: Renaming) -> dict[str, Named]:
    """Apply the table of the trainer whose signs are found, if any, to the tensors that are not renamed yet."""
    rest, target = {key: named for key, named in tensors.items() if not named.is_renamed}, renaming.target
    kinds = one_of_each_kind(rest)
    for naming in map(built_in, TABLES):
        # A model that has a trainer's names itself, as InternLM2 has torchtitan's, needs no renaming.
        if not naming.signs or not (prefixes := naming.prefixes(kinds)) or naming.prefixes(target.names):
            continue
        is_side_module = 2 * sum(key.startswith(tuple(prefixes)) for key in rest) < len(rest)
        if is_side_module and not any(family.suits(target) for family in naming.families):
            continue
        done = [(name, named) for name, named in tensors.items() if named.is_renamed]
        renaming.notes.add(
            "note", "names-mapped", f"converted from {naming.name}'s names and layout for {target.model_type}"
        )
        return by_name([*done, *renaming.apply(naming, prefixes, rest).items()])
    return tensors


def _report_unused_rows(naming: Naming, renaming: Renaming) -> None:
    family = naming.family(renaming.target)
    rows = [*family.rows, *naming.rows]
    for table in (*family.then, *naming.then):
        if renaming.used_rows.isdisjoint(built_in(table).all_rows()):
            renaming.notes.add(
                "warning", "unused-table", f"{naming.name} asks for {table}, which matches no tensor and did nothing"
            )
    if unused := [row.sources[0].text for row in rows if row not in renaming.used_rows]:
        # A row with steps that misses its tensors can leave them with the right names and the wrong layout.
        matters = len(unused) == len(rows) or any(row.steps and row not in renaming.used_rows for row in rows)
        text = f"no tensor matches {counted(len(unused), 'row')} of {naming.name}: {some(unused)}"
        renaming.notes.add("warning" if matters else "note", "unused-rows", text)


def _refuse_unknown(keys: list[str], renaming: Renaming) -> None:
    """A tensor that stayed behind when its layer was renamed would pass for one that lies outside the model."""
    behind = [key for key in keys if layer_of(key) in renaming.moved_layers]
    if unknown := [key for key in behind if not may_be_state(key)]:
        raise ModelError(
            f"No table of names has a row for {counted(len(unknown), 'tensor')} inside the model's layers: "
            f"{some(unknown)}. The model would compute something else without them. With --names, give each its name "
            "in the model, or null to leave it out. --raw keeps all tensors under their own names."
        )
