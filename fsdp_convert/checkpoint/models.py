"""Every model within one step's folders, and the choice of the main one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

from fsdp_convert.checkpoint.file_names import (
    COPIES,
    MAIN_MODELS,
    MANIFEST,
    MODEL_FOLDER,
    is_scratch,
    is_secondary,
    is_state,
    is_trainers_name,
    stem,
)
from fsdp_convert.checkpoint.layouts import (
    Layout,
    file_layout,
    find_layouts,
    is_export,
    loose_files,
    module_folders,
    read_modules,
    zero_save,
)
from fsdp_convert.checkpoint.training_state import holds_weights
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

# A folder costs one request in a bucket, and a loose file a few more.
_MAX_DEPTH, _MAX_FOLDERS, _MAX_LOOSE_FILES = 4, 64, 8
_UNRELATED = (".git", ".cache", ".venv", "__pycache__")
_REGISTERED = re.compile(r"custom_checkpoint_\d+\.pkl")  # what accelerate's `register_for_checkpointing` saves


class Priority(IntEnum):
    """How likely a model is to be its step's main one, the likeliest first."""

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
    priority: Priority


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


def find_models(folders: list[Place]) -> list[Model]:
    """Every model in a step's folders, as `walk` gives them. The likeliest to be the main one is first."""
    root, modules = folders[0], module_folders(folders[0])
    models, read_with_root = list(_models_in(root, root)), [*modules.values(), zero_save(root)]
    for folder in folders[1:]:
        is_part = any(is_state(name) or MODEL_FOLDER.fullmatch(name) for name in folder.relative_to(root).split("/"))
        if not (is_part or folder in read_with_root or MANIFEST in folder.entries):
            models += _models_in(folder, root)
    if len(modules) > 1 and is_export(root):
        models[0] = replace(models[0], layout=Layout("0", root, partial(read_modules, modules)))

    def order(model: Model) -> tuple[int, ...]:
        name = _top_name(model.place, root)
        preference = MAIN_MODELS.index(name) if name in MAIN_MODELS else 0
        return model.priority, preference, model.place.is_file(), model.place.path.count("/")

    models.sort(key=order)
    return [_labelled(model, models, root) for model in models]


def _models_in(folder: Place, root: Place) -> Iterator[Model]:
    for layout in find_layouts(folder):
        yield Model(layout, folder, _priority(folder, root))
    # A name can mislead, so a loose file counts only if it holds weights, as a data loader's state does not.
    for name in sorted(loose_files(folder), key=lambda name: stem(name) not in MAIN_MODELS)[:_MAX_LOOSE_FILES]:
        layout, priority = file_layout(folder / name), _priority(folder / name, root)
        has_weights = _has_weights(layout)
        if has_weights is None and priority is Priority.UNKNOWN:
            priority = Priority.UNREADABLE
        if has_weights is not False:
            yield Model(layout, folder / name, priority)
    for name in list(filter(_REGISTERED.fullmatch, folder.files()))[:_MAX_LOOSE_FILES]:
        if _has_weights(layout := file_layout(folder / name)):
            label = "ema" if "shadow_params.0" in layout.read().tensors else stem(name)
            yield Model(replace(layout, label=label), folder / name, Priority.SECONDARY)


def _has_weights(layout: Layout) -> bool | None:
    """None if its files cannot be read."""
    try:
        return holds_weights(layout.read())
    except CheckpointError:
        return None


def _top_name(place: Place, root: Place) -> str:
    """The name, without a suffix, of the step's entry that is or holds a place."""
    name = place.relative_to(root).partition("/")[0]
    return stem(name) or name


def _priority(place: Place, root: Place) -> Priority:
    path = place.relative_to(root)
    if place == root:
        return Priority.OWN
    if is_secondary(path) or path.startswith("."):
        return Priority.SECONDARY
    folder = place.parent if place.is_file() else place
    if folder != root and folder.name in COPIES and (is_export(folder) or find_layouts(folder.parent)):
        return Priority.COPY
    return Priority.NAMED if _top_name(place, root) in MAIN_MODELS else Priority.UNKNOWN


def _labelled(model: Model, models: list[Model], root: Place) -> Model:
    """Label a model by its path, and give it the folders around it. The step's own optimizer is the main model's."""
    is_main = model.place == models[0].place and model.priority is not Priority.SECONDARY
    parents = [folder for folder in model.layout.folder.parents_up_to(root) if is_main or folder != root]
    label, path = model.layout.label, model.place.relative_to(root)
    if path and label.isdigit() and not (is_main and len(find_layouts(model.place)) > 1):
        top_name = _top_name(model.place, root)
        first = next(other for other in models if _top_name(other.place, root) == top_name)
        name = top_name if first.place == model.place else path
        label = name if label == "0" else f"{name}/{label}"
    return replace(model, layout=replace(model.layout, label=label, parents=tuple(parents)))


def choose_model(step: Place, models: list[Model], label: str | None, notes: Notes) -> tuple[Model, list[str]]:
    """The model of that label or else the main one, and the labels of the others that are no copy of it."""
    labels = [model.layout.label for model in models]
    if label is not None and label not in labels:
        raise CheckpointError(f"{step} has no model {label}. Its models: {some(labels)}.")
    chosen = models[0 if label is None else labels.index(label)]
    others = [model for model in models if model is not chosen]
    equals = [other.place for other in others if other.priority is Priority.UNKNOWN and other.place != chosen.place]
    if label is None and chosen.priority is Priority.UNKNOWN and equals:
        raise CheckpointError(
            f"{step} holds several sets of weights: {some([chosen.place, *equals])}. "
            "Pass one of them, or its name as --select."
        )
    if others and chosen is models[0]:
        notes.add("note", "other-models", f"took model {labels[0]}; --select {' or '.join(labels[1:])} takes another")
    if label is None and (chosen.priority is Priority.SECONDARY or (labels[0].isdigit() and labels[0] != "0")):
        notes.add("warning", "no-main-model", f"{step} lacks a main model, so its model {labels[0]} is taken")
    return chosen, [model.layout.label for model in others if model.priority is not Priority.COPY]
