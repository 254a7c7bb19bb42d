"""From whatever path the user gave to the checkpoints that it stands for."""

from fsdp_convert.checkpoint.file_names import (
    COPIES,
    MODEL_FOLDER,
    OPTIMIZER_FOLDER,
    SIDE_FOLDERS,
    WEIGHT_SUFFIXES,
    FileKind,
    file_kind,
    is_archive,
    is_scratch,
    is_state,
    is_trainers_name,
    may_hold_weights,
    position_of,
)
from fsdp_convert.checkpoint.layouts import (
    find_layouts,
    laid_out_files,
    loose_files,
    refuse_foreign_files,
    refuse_foreign_names,
    zero_save,
)
from fsdp_convert.checkpoint.models import Model, Priority
from fsdp_convert.checkpoint.steps import RunFolder, Step
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.zero import is_zero
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_PART_SUFFIXES = (*WEIGHT_SUFFIXES, ".distcp", ".metadata", ".json", ".yaml", ".pkl", ".jinja", ".model", ".txt", ".md")
_MAX_DEPTH, _MAX_INNER_FOLDERS = 2, 32  # of the search for a run below the path that was given
_PASS = (
    "Pass a run folder, a checkpoint folder (with pytorch_model_fsdp_0/, .distcp files or per-rank files), "
    "or one weights file."
)


def find_steps(place: Place, wants_run: bool, notes: Notes) -> tuple[list[Step], bool]:
    """The checkpoints at a path, in the order of training, and whether they are those of a run folder.

    `wants_run` prefers a folder's checkpoints to any weights that the folder holds itself.
    """
    if not place.entries and not place.is_file():
        state = "is empty or unreadable" if place.name in place.parent.entries else "does not exist"
        raise CheckpointError(f"{place} {state}. Pass the checkpoint folder that the trainer wrote.")
    found = (_step_around(place) or _search(place, wants_run)) if place.entries else _step_of_file(place)
    if isinstance(found, Step):
        return [found], False
    if not wants_run and find_layouts(found.folder):
        text = f"{found.folder} also has weights of its own, maybe later ones; for those, pass their file"
        notes.add("warning", "run-has-weights", text)
    if others := [*found.export_names, *found.unnumbered_names]:
        notes.add("note", "not-a-step", f"not among the run's numbered steps: {some(others)}. For one, pass its path")
    return list(found.steps), True


def _step_of_file(file: Place) -> Step:
    """The checkpoint that a file is, or is a part of. No file stands for a whole run."""
    folder = file.parent
    refuse_foreign_names(file, [file.name, folder.name])
    if is_archive(file.name):
        raise CheckpointError(f"{file} is an archive. Unpack it, and pass the folder that comes out.")
    if (label := laid_out_files(folder).get(file.name)) in [layout.label for layout in find_layouts(folder)]:
        return (_step_around(folder) if label == "0" else None) or Step(folder, label)
    if may_hold_weights(file.name):
        is_only_model = position_of(folder.name) and [model.place for model in Step(folder).models] == [file]
        return Step(folder if is_only_model else file)
    if file.name.endswith(_PART_SUFFIXES) or file_kind(file.name) is FileKind.MARKER:
        found = _step_around(folder) or _classify(folder, wants_run=False)
        if isinstance(found, Step) and folder.is_within(found.place):
            return found
    there = some(step.place.name for step in RunFolder(folder).steps)
    raise CheckpointError(
        f"{file} is neither a weights file ({', '.join(WEIGHT_SUFFIXES)}) nor a part of one checkpoint. "
        + (f"Pass its folder, or one of the checkpoints there: {there}." if there else _PASS)
    )


def _step_around(folder: Place) -> Step | None:
    """The checkpoint that a folder is a part of, such as its shards, its optimizer or its tokenizer."""
    parent = folder.parent
    if is_zero(folder) and zero_save(parent) == folder:
        return Step(parent)
    if match := MODEL_FOLDER.fullmatch(folder.name):
        # A shard folder that was copied out on its own does not make a checkpoint of the folder around it.
        is_whole_save = position_of(parent.name) or any(map(is_state, parent.entries)) or len(find_layouts(parent)) > 1
        return Step(parent, match[1]) if is_whole_save else Step(folder)
    if position_of(folder.name) or not is_trainers_name(folder.name) or RunFolder(folder).steps:
        return None
    top = folder  # the step's own entry that is or holds the folder
    while is_trainers_name(top.parent.name) and not position_of(top.parent.name):
        top = top.parent
    if position_of(top.parent.name):
        step = Step(top.parent)
        for owner in [folder, *folder.parents_up_to(top)]:
            if model := next((model for model in step.models if model.place.is_within(owner)), None):
                return Step(step.place, model.layout.label)
        return step if is_state(top.name) or top.name in SIDE_FOLDERS else None
    is_part = OPTIMIZER_FOLDER.fullmatch(folder.name) or (folder.name in SIDE_FOLDERS and not find_layouts(folder))
    return Step(parent) if is_part and Step(parent).models else None


def _search(root: Place, wants_run: bool) -> Step | RunFolder:
    """The one run or checkpoint that a folder is, or holds within two levels."""
    found: dict[Place, Step | RunFolder] = {}
    files: list[Place] = []
    level = [root]
    for _ in range(_MAX_DEPTH + 1):
        found |= {folder: kind for folder in level if (kind := _classify(folder, wants_run))}
        others = [folder for folder in level if folder not in found]
        files += [model.place for folder in others for model in _loose_models(folder)]
        level = [inner for folder in others for inner in _subfolders(folder)]
    # Logs and samples are kept by step too, and some trainers keep a run of exports beside their checkpoints.
    places = [place for place, kind in found.items() if _has_models(kind)] or list(found)
    exports = [place for place in places if place.name in COPIES or is_state(place.name)]
    places = [place for place in places if not (place in exports and place.parent / "checkpoints" in places)]
    if len(places) + len(files) > 1:
        raise CheckpointError(
            f"{root} is not a checkpoint, but holds several: {some([*files, *places])}. Pass one of them."
        )
    if not places:
        raise CheckpointError(f"{root} is not a checkpoint: it holds {some(sorted(root.entries), 6)}. {_PASS}")
    return found[places[0]]


def _subfolders(folder: Place) -> list[Place]:
    names = [name for name in folder.folders() if not (name.startswith(".") or is_scratch(name))]
    names = [name for name in names if not OPTIMIZER_FOLDER.fullmatch(name)]
    return [folder / name for name in names] if len(names) <= _MAX_INNER_FOLDERS else []


def _loose_models(folder: Place) -> list[Model]:
    models = Step(folder).models if loose_files(folder) else []
    return [model for model in models if model.place.parent == folder and model.place.is_file()]


def _has_models(found: Step | RunFolder) -> bool:
    return any(step.models for step in ([found] if isinstance(found, Step) else reversed(found.steps)))


def _classify(folder: Place, wants_run: bool) -> Step | RunFolder | None:
    """Whether a folder is itself a run, one checkpoint, or neither."""
    run, step = RunFolder(folder), Step(folder)
    is_numbered = step.number is not None
    if find_layouts(folder) or (is_numbered and any(model.priority is Priority.NAMED for model in step.models)):
        # What a script saves at its end may be one rank's piece of the model, so the run's checkpoints come first.
        return run if run.steps and (wants_run or (not is_numbered and _has_models(run))) else step
    if run.steps:
        return run
    refuse_foreign_files(folder)

    # It can still be one checkpoint, whose model lies in a subfolder or under a script's own file name.
    is_named, has_config = bool(position_of(folder.name)), "config.json" in folder.entries
    if not (is_named or has_config or loose_files(folder) or any(map(is_trainers_name, folder.folders()))):
        return None
    if not step.models or any(_has_models(RunFolder(inner)) for inner in step.folders[1:]):
        return None
    main, *others = step.models
    is_own_file = main.place.parent == folder and main.place.is_file()
    if is_own_file and not (others or is_named) and main.layout.read().world_size == 1:
        return Step(main.place)
    is_clear = (is_own_file or has_config) and all(other.priority > main.priority for other in others)
    return step if is_named or is_clear or main.priority is Priority.NAMED else None
