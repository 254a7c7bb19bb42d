"""A bounded look through a step's whole folder, for every model in it."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial

from fsdp_convert.checkpoint.file_names import (
    COPIES,
    MAIN_MODELS,
    MODEL_FOLDER,
    SIDE_FOLDERS,
    is_scratch,
    is_secondary,
    is_state,
)
from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.layouts.file_sets import matches, read_files
from fsdp_convert.checkpoint.layouts.folder import Layout, find_layouts, is_export, loose_files
from fsdp_convert.checkpoint.layouts.modules import module_folders, read_modules
from fsdp_convert.checkpoint.layouts.names import laid_out_index, stem
from fsdp_convert.checkpoint.training_state import holds_weights
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

# A folder costs one request in a bucket, and a loose file a few more.
_MAX_DEPTH, _MAX_FOLDERS, _MAX_LOOSE_FILES = 4, 64, 8
_UNRELATED = (".git", ".cache", ".venv", "__pycache__")


class Standing(IntEnum):
    """How strong a model's claim is to be its step's main one, the strongest first."""

    OWN = 0  # in the step's own folder, in a known layout
    NAMED = 1  # under a name that some trainer gives to its main model
    UNKNOWN = 2
    UNREADABLE = 3  # a loose file that may not be a model at all
    COPY = 4  # another form of a model's weights, such as a consolidated export
    SECONDARY = 5


@dataclass(frozen=True)
class Model:
    layout: Layout
    place: Place  # its folder, or its first file
    standing: Standing


def is_trainers_name(name: str) -> bool:
    """Whether trainers use this name for a folder within a step."""
    is_listed = stem(name) in MAIN_MODELS or name in COPIES or name in SIDE_FOLDERS
    return is_listed or is_state(name) or is_secondary(name) or bool(MODEL_FOLDER.fullmatch(name))


def walk(root: Place, enters: Callable[[str], bool] = lambda name: True) -> list[Place]:
    """A folder and those within it, the shallowest first. Past the limits, the names that trainers use are kept."""
    found, level = [root], [root]
    for _ in range(_MAX_DEPTH):
        inner = [folder / name for folder in level for name in folder.folders() if name not in _UNRELATED]
        inner = [folder for folder in inner if enters(folder.name) and not is_scratch(folder.name)]
        inner.sort(key=lambda folder: not is_trainers_name(folder.name))
        level = inner[: (_MAX_FOLDERS - len(found) + 1) // 2]  # half is left for the deeper levels
        found += level
    return found


def relative(place: Place, root: Place) -> str:
    return place.path.removeprefix(root.path).strip("/")


def is_within(place: Place, folder: Place) -> bool:
    return f"{place.path}/".startswith(posixpath.join(folder.path, ""))


def parents_within(place: Place, root: Place) -> list[Place]:
    """The folders around a place, from the nearest up to the root."""
    parents = []
    while place != root and is_within(place, root):
        parents.append(place := place.parent)
    return parents


def find_models(folders: list[Place]) -> list[Model]:
    """Every model in a step's folders, as `walk` gives them. The likeliest to be the main one is first."""
    root, modules = folders[0], module_folders(folders[0])
    models = []
    for folder in folders:
        parts = relative(folder, root).split("/")
        is_part = folder in modules.values() or any(is_state(part) or MODEL_FOLDER.fullmatch(part) for part in parts)
        if folder == root or not (is_part or "conversion.json" in folder.entries):
            models += _models_in(folder, root)
    if len(modules) > 1 and is_export(root):
        models[0] = replace(models[0], layout=Layout("0", root, partial(read_modules, modules)))
    models.sort(key=lambda model: (model.standing, _preference(model, root), model.place.path.count("/")))
    return [_placed(model, models, root) for model in models]


def _models_in(folder: Place, root: Place) -> list[Model]:
    layouts = find_layouts(folder)
    models = [Model(layout, folder, _standing(folder, root)) for layout in layouts]
    loose = [item for item in loose_files(folder).items() if not (layouts and laid_out_index(item[0]))]
    loose.sort(key=lambda item: stem(item[0]) not in MAIN_MODELS)
    for name, read in loose[:_MAX_LOOSE_FILES]:
        if (standing := _standing_of_file(folder / name, root, read)) is not None:
            models.append(Model(Layout("0", folder, read), folder / name, standing))
    return [*models, *_registered_models(folder)]


def _registered_models(folder: Place) -> Iterator[Model]:
    """The objects with weights among those that a script gave to accelerate's `register_for_checkpointing`."""
    for match in matches(r"custom_checkpoint_\d+\.pkl", folder.files())[:_MAX_LOOSE_FILES]:
        read = cache(partial(read_files, [folder / match[0]]))
        with suppress(CheckpointError):
            if holds_weights(read()):
                label = "ema" if "shadow_params.0" in read().tensors else stem(match[0])
                yield Model(Layout(label, folder, read), folder / match[0], Standing.SECONDARY)


def _top_name(place: Place, root: Place) -> str:
    """The name, without a suffix, of the step's entry that is or holds a place."""
    name = relative(place, root).partition("/")[0]
    return stem(name) or name


def _standing(place: Place, root: Place) -> Standing:
    path = relative(place, root)
    if place == root:
        return Standing.OWN
    if is_secondary(path) or path.startswith("."):
        return Standing.SECONDARY
    folder = place.parent if place.is_file() else place
    if folder != root and folder.name in COPIES and (is_export(folder) or find_layouts(folder.parent)):
        return Standing.COPY
    return Standing.NAMED if _top_name(place, root) in MAIN_MODELS else Standing.UNKNOWN


def _standing_of_file(file: Place, root: Place, read: Callable[[], Contents]) -> Standing | None:
    """A name can mislead, so a loose file counts only if it holds weights, as a data loader's state does not."""
    standing = _standing(file, root)
    try:
        return standing if holds_weights(read()) else None
    except CheckpointError:
        return Standing.UNREADABLE if standing is Standing.UNKNOWN else standing


def _preference(model: Model, root: Place) -> tuple[int, bool]:
    name = _top_name(model.place, root)
    return MAIN_MODELS.index(name) if name in MAIN_MODELS else 0, model.place.is_file()


def _placed(model: Model, models: list[Model], root: Place) -> Model:
    """Label a model by its path, and give it the folders around it. The step's own optimizer is the main model's."""
    is_main = model.place == models[0].place and model.standing is not Standing.SECONDARY
    parents = [folder for folder in parents_within(model.layout.folder, root) if is_main or folder != root]
    label, path = model.layout.label, relative(model.place, root)
    if path and label.isdigit() and not (is_main and len(find_layouts(model.place)) > 1):
        first = next(other for other in models if _top_name(other.place, root) == _top_name(model.place, root))
        name = _top_name(model.place, root) if first.place == model.place else path
        label = name if label == "0" else f"{name}/{label}"
    return replace(model, layout=replace(model.layout, label=label, parents=tuple(parents)))


def choose_model(step: Place, models: list[Model], label: str | None, notes: Notes) -> tuple[Model, list[str]]:
    """The model of that label or else the main one, and the labels of the others that are no copy of it."""
    by_label = {model.layout.label: model for model in reversed(models)}
    labels = [model.layout.label for model in models]
    if label is not None and label not in by_label:
        raise CheckpointError(f"{step} has no model {label}. Its models: {some(labels)}.")
    chosen = models[0] if label is None else by_label[label]
    others = [model for model in models if model is not chosen]
    rivals = [other.place for other in others if other.standing is Standing.UNKNOWN and other.place != chosen.place]
    if label is None and chosen.standing is Standing.UNKNOWN and rivals:
        raise CheckpointError(
            f"{step} holds several sets of weights: {some([chosen.place, *rivals])}. "
            "Pass one of them, or its name as --select."
        )
    if others and chosen is models[0]:
        notes.add("note", "other-models", f"took model {labels[0]}; --select {' or '.join(labels[1:])} takes another")
    if label is None and (chosen.standing is Standing.SECONDARY or (labels[0].isdigit() and labels[0] != "0")):
        notes.add("warning", "no-main-model", f"{step} lacks a main model, so its model {labels[0]} is taken")
    return chosen, [model.layout.label for model in others if model.standing is not Standing.COPY]
