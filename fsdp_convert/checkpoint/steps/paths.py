"""From whatever path the user gave to the checkpoints that it stands for."""

import re

from fsdp_convert.checkpoint.file_names import (
    COPIES,
    MODEL_FOLDER,
    OPTIMIZER_FOLDER,
    SIDE_FOLDERS,
    WEIGHT_SUFFIXES,
    is_archive,
    is_scratch,
    is_state,
    may_hold_weights,
)
from fsdp_convert.checkpoint.layouts.file_sets import numbers_are_ranks
from fsdp_convert.checkpoint.layouts.folder import find_layouts, loose_files
from fsdp_convert.checkpoint.layouts.foreign import refuse_foreign_files, refuse_foreign_names
from fsdp_convert.checkpoint.layouts.names import laid_out_index
from fsdp_convert.checkpoint.layouts.tree import Standing, is_trainers_name, is_within, parents_within
from fsdp_convert.checkpoint.steps.names import progress_of
from fsdp_convert.checkpoint.steps.run_folder import list_steps
from fsdp_convert.checkpoint.steps.step import Step
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_SIDE_FILE = re.compile(r".*\.(distcp|metadata|json|yaml|pkl|jinja|model|txt|md)")
_MAX_INNER_FOLDERS = 32
_PASS = (
    "Pass a run folder, a checkpoint folder (with pytorch_model_fsdp_0/, .distcp files or per-rank files), "
    "or one weights file."
)


def find_steps(place: Place, wants_run: bool, notes: Notes) -> tuple[list[Step], bool]:
    """The checkpoints at a path, in the order of training, and whether the path is a run folder.

    `wants_run` prefers a folder's checkpoints to any weights that the folder holds itself.
    """
    if place.is_file() and not place.entries:
        return [_step_of_file(place)], False
    if not place.entries:
        state = "is empty or unreadable" if place.name in place.parent.entries else "does not exist"
        raise CheckpointError(f"{place} {state}. Pass the checkpoint folder that the trainer wrote.")
    if step := _step_around(place):
        return [step], False
    if found := _search(place, wants_run, notes, depth=2):
        return found
    refuse_foreign_files(place, depth=2)
    raise CheckpointError(f"{place} is not a checkpoint: it holds {some(sorted(place.entries), 6)}. {_PASS}")


def _step_of_file(file: Place) -> Step:
    """The checkpoint that a file is, or is a part of. No file stands for a whole run."""
    folder, index = file.parent, laid_out_index(file.name)
    refuse_foreign_names(file, [file.name, folder.name])
    labels = [layout.label for layout in find_layouts(folder)]
    if may_hold_weights(file.name) and file.name.startswith("model_") and numbers_are_ranks(folder):
        index = "0"
    if index in labels:
        return (_step_around(folder) if index == "0" else None) or Step(folder, index)
    if may_hold_weights(file.name):
        is_only_model = progress_of(folder.name) and [model.place for model in Step(folder).models] == [file]
        return Step(folder if is_only_model else file)
    if is_archive(file.name):
        raise CheckpointError(f"{file} is an archive. Unpack it, and pass the folder that comes out.")
    if _SIDE_FILE.fullmatch(file.name) or file.name.endswith(WEIGHT_SUFFIXES):
        steps, is_run = find_steps(folder, False, Notes())
        if not is_run and is_within(folder, steps[0].place):
            return steps[0]
    there = some(step.place.name for step in list_steps(folder, Notes()))
    raise CheckpointError(
        f"{file} is neither a weights file ({', '.join(WEIGHT_SUFFIXES)}) nor a part of one checkpoint. "
        + (f"Pass its folder, or one of the checkpoints there: {there}." if there else _PASS)
    )


def _step_around(folder: Place) -> Step | None:
    """The checkpoint that a folder is a part of, such as its shards, its optimizer or its tokenizer."""
    parent = folder.parent
    if match := MODEL_FOLDER.fullmatch(folder.name):
        return Step(parent, match[1]) if _is_whole_save(parent) else Step(folder)
    if progress_of(folder.name) or list_steps(folder, Notes()):
        return None
    inner = folder
    while is_trainers_name(inner.name):
        if progress_of(inner.parent.name):
            return _part_of(Step(inner.parent), folder)
        inner = inner.parent
    is_part = OPTIMIZER_FOLDER.fullmatch(folder.name) or (folder.name in SIDE_FOLDERS and not find_layouts(folder))
    return Step(parent) if is_part and Step(parent).models else None


def _part_of(step: Step, folder: Place) -> Step | None:
    """The step, with the model that one of its folders holds or belongs to."""
    *owners, _ = [folder, *parents_within(folder, step.place)]
    for owner in owners:
        if model := next((model for model in step.models if is_within(model.place, owner)), None):
            return Step(step.place, model.layout.label)
    return step if is_state(owners[-1].name) or owners[-1].name in SIDE_FOLDERS else None


def _is_whole_save(folder: Place) -> bool:
    """A shard folder that was copied out on its own does not make a checkpoint of the folder around it."""
    has_state = any(map(is_state, folder.entries)) or "trainer_state.json" in folder.entries
    return has_state or progress_of(folder.name) is not None or len(find_layouts(folder)) > 1


def _search(folder: Place, wants_run: bool, notes: Notes, depth: int) -> tuple[list[Step], bool] | None:
    remarks, own = Notes(), Step(folder)
    steps, is_numbered = list_steps(folder, remarks), own.number is not None
    has_weights = bool(find_layouts(folder)) or (is_numbered and _has_named_model(own))
    if steps and not wants_run and has_weights:
        # What a script saves at its end may be one rank's piece of the model, so the run's checkpoints come first.
        if is_numbered or not any(step.models for step in steps):
            return [own], False
        notes.add(
            "warning",
            "run-has-weights",
            f"{folder} also has weights of its own, maybe later ones; for those, pass their file",
        )
    if steps:
        notes += remarks
        return steps, True
    if has_weights:
        return [own], False
    refuse_foreign_files(folder)
    if step := _nested_checkpoint(own):
        return [step], False
    return _search_below(own, wants_run, notes, depth)


def _has_named_model(step: Step) -> bool:
    return any(model.standing is Standing.NAMED for model in step.models)


def _nested_checkpoint(step: Step) -> Step | None:
    """The folder as one checkpoint, if its model lies in a subfolder or under a script's own file name."""
    folder = step.place
    is_marked = progress_of(folder.name) or "config.json" in folder.entries
    if not (is_marked or loose_files(folder) or any(map(is_trainers_name, folder.folders()))):
        return None
    if not step.models or any(inner.models for at in step.folders[1:] for inner in list_steps(at, Notes())):
        return None
    main, *others = step.models
    is_own_file = main.place.parent == folder and main.place.is_file()
    if is_own_file and not (others or progress_of(folder.name)) and main.layout.read().world_size == 1:
        return Step(main.place)
    is_clear = all(other.standing > main.standing for other in others)
    return (
        step
        if progress_of(folder.name) or _has_named_model(step) or (is_clear and (is_own_file or is_marked))
        else None
    )


def _search_below(outer: Step, wants_run: bool, notes: Notes, depth: int) -> tuple[list[Step], bool] | None:
    """The one run or checkpoint in a folder's subfolders."""
    folder = outer.place
    names = [name for name in folder.folders() if not (name.startswith(".") or is_scratch(name))]
    names = [name for name in names if not OPTIMIZER_FOLDER.fullmatch(name)]
    if not depth or len(names) > _MAX_INNER_FOLDERS:
        return None
    remarks = {name: Notes() for name in names}
    inner = {name: found for name in names if (found := _search(folder / name, wants_run, remarks[name], depth - 1))}
    # Logs and samples are kept by step too, and some trainers keep a run of exports beside their checkpoints.
    inner = {name: found for name, found in inner.items() if any(step.models for step in found[0])} or inner
    copies = [name for name in inner if name in COPIES or is_state(name)] if "checkpoints" in inner else []
    models = outer.models if loose_files(folder) else []
    files = [model.place for model in models if model.place.parent == folder and model.place.is_file()]
    places = [folder / name for name in inner if name not in copies]
    if len(places) + len(files) > 1:
        raise CheckpointError(
            f"{folder} is not a checkpoint, but holds several: {some([*files, *places])}. Pass one of them."
        )
    if not places:
        return None
    notes += remarks[places[0].name]
    if copies:
        notes.add("note", "other-runs", f"took the checkpoints in {places[0]}; for {some(copies)}, pass its path")
    return inner[places[0].name]
