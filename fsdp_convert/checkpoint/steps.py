"""From whatever path the user gave to the checkpoints that it stands for."""

import re
from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.foreign import refuse_foreign_files, refuse_foreign_names
from fsdp_convert.checkpoint.formats.damage import Unfinished, read_json
from fsdp_convert.checkpoint.layouts import (
    MODEL_FOLDER,
    NOT_WEIGHTS,
    OPTIMIZER_FOLDER,
    WEIGHT_SUFFIXES,
    Layout,
    find_layouts,
    single_file,
)
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_STEP = re.compile(r"(?:steps?|checkpoint|ckpt|(?<![a-z])(?:iter|ba))[-_=]?(\d+)(?![\dbm])", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:(?:epoch|ep)[-_=]?)?(\d+)")
_UNNUMBERED = re.compile(r"(checkpoint[-_])?(last|final)([-_.].*)?")
# A file that stands for its folder, with the index of its model. Any other weights file stands for itself.
_PART_OF_FOLDER = re.compile(
    r"(?:pytorch_model(?:_fsdp)?|model|adapter_model|diffusion_pytorch_model)(?:_(\d+))?"
    r"(?:(?:-\d+-of-\d+)?\.(?:bin|safetensors)|(?:_world_size_\d+)?_rank_?\d+\.\w+)"
    r"|shard-\d+-model-.*|.*rank[-_]?\d+\.\w+"
)


@dataclass(frozen=True)
class Step:
    """One checkpoint, not yet read."""

    place: Place  # its folder, or its only file
    select: str | None = None  # the model that the path itself pointed at

    @property
    def name(self) -> str:
        if MODEL_FOLDER.fullmatch(self.place.name):
            return self.place.parent.name or self.place.name
        return self.place.name.rpartition(".")[0] if self.place.is_file() else self.place.name

    @property
    def number(self) -> int | None:
        return step_number(self.place.name)

    def layouts(self) -> list[Layout]:
        if self.place.is_file():
            return [single_file(self.place)]
        if {".metadata", "common.pt"} <= self.place.entries.keys():
            refuse_foreign_files(self.place)
        if layouts := find_layouts(self.place):
            return layouts
        refuse_foreign_files(self.place, depth=1)
        if len(loose := _loose_files(self.place)) == 1:
            return [single_file(loose[0])]
        inner = [found for name in _model_folders(self.place) if (found := find_layouts(self.place / name))]
        if len(inner) == 1 and not loose:
            return inner[0]
        if inner or loose:
            places = some([*loose, *(found[0].folder for found in inner)])
            raise CheckpointError(f"{self.place} holds several sets of weights: {places}. Pass one of them.")
        raise Unfinished(f"{self.place} holds no weights: its save did not finish. Use another step.")


def step_number(name: str) -> int | None:
    numbers = _STEP.findall(name) or (_NUMBERED.findall(name) if _NUMBERED.fullmatch(name) else [])
    return int(numbers[-1]) if numbers and not name.startswith((".", "hf-", "tmp-")) else None


def _loose_files(folder: Place) -> list[Place]:
    return [folder / name for name in folder.files() if name.endswith(WEIGHT_SUFFIXES) and not NOT_WEIGHTS.match(name)]


def _model_folders(folder: Place) -> list[str]:
    """The folders in which a model may lie, less this tool's own outputs."""
    names = (name for name in folder.folders() if not name.startswith((".", "hf-", "tmp-")) and name != "resume")
    return [name for name in names if not OPTIMIZER_FOLDER.fullmatch(name)]


def _numbered(folder: Place, notes: Notes) -> list[Step]:
    """One checkpoint for each number: `checkpoint-500` and not a copy such as `checkpoint-500-merged`."""
    steps: dict[int, Step] = {}
    places = [*(folder / name for name in folder.folders()), *_loose_files(folder)]
    for place in sorted(places, key=lambda place: (place.name.startswith("ep"), len(place.name))):
        if (number := step_number(place.name)) is None:
            if _UNNUMBERED.fullmatch(place.name):
                notes.add("note", f"{place.name} has no step in its name, so it is taken only if you pass its path")
        elif (kept := steps.setdefault(number, Step(place))).place != place:
            notes.add("note", f"step {number} is {kept.place.name}; for {place.name}, pass its path")
    return [steps[number] for number in sorted(steps)]


def _step_of_file(file: Place) -> Step | None:
    """The checkpoint that a weights file belongs to, or is. None for any other file."""
    refuse_foreign_names(file, [file.name, file.parent.name])
    if not file.name.endswith(WEIGHT_SUFFIXES) or NOT_WEIGHTS.match(file.name):
        return None
    part, labels = _PART_OF_FOLDER.fullmatch(file.name), [layout.label for layout in find_layouts(file.parent)]
    if not part or (part[1] or "0") not in labels:
        return Step(file)
    if part[1] is None and _is_role(file.parent):
        return Step(file.parent.parent, file.parent.name)
    return Step(file.parent, part[1] or "0")


def _is_whole_save(folder: Place) -> bool:
    """A shard folder that was copied out on its own does not make a checkpoint of the folder around it."""
    has_state = any(NOT_WEIGHTS.match(name) or name == "trainer_state.json" for name in folder.entries)
    return has_state or step_number(folder.name) is not None or len(find_layouts(folder)) > 1


def _is_role(folder: Place) -> bool:
    return folder.name in ("actor", "critic", "model") and step_number(folder.parent.name) is not None


def find_steps(place: Place, wants_run: bool, notes: Notes) -> tuple[list[Step], bool]:
    """The checkpoints at a path, in the order of training, and whether the path is a run folder."""
    if not place.entries:
        if not place.is_file():
            state = "is empty or unreadable" if place.name in place.parent.entries else "does not exist"
            raise CheckpointError(f"{place} {state}. Pass the checkpoint folder that the trainer wrote.")
        if step := _step_of_file(place):
            return [step], False
        place = place.parent
    if match := MODEL_FOLDER.fullmatch(place.name):
        return [Step(place.parent, match[1]) if _is_whole_save(place.parent) else Step(place)], False
    if OPTIMIZER_FOLDER.fullmatch(place.name) and find_layouts(place.parent):
        return [Step(place.parent)], False
    if place.name == "huggingface" and not find_layouts(place) and find_layouts(place.parent):
        place = place.parent
    if _is_role(place) and find_layouts(place):
        return [Step(place.parent, place.name)], False
    if found := _search(place, wants_run, notes, depth=2):
        return found
    refuse_foreign_files(place, depth=2)
    raise CheckpointError(
        f"{place} is not a checkpoint: it holds {some(sorted(place.entries), 6)}. Pass a run folder, a checkpoint "
        "folder (with pytorch_model_fsdp_0/, .distcp files or per-rank files), or one weights file."
    )


def _search(folder: Place, wants_run: bool, notes: Notes, depth: int) -> tuple[list[Step], bool] | None:
    remarks = Notes()
    numbered, has_weights = _numbered(folder, remarks), bool(find_layouts(folder))
    # What a script saves at its end may be one rank's piece of the model, so the run's checkpoints come first.
    holds_checkpoints = step_number(folder.name) is None and any(find_layouts(step.place) for step in numbered)
    if has_weights and not (numbered and (wants_run or holds_checkpoints)):
        return [Step(folder)], False
    if numbered:
        notes += remarks
        if has_weights and not wants_run:
            notes.add("warning", f"{folder} also has weights of its own, maybe later ones; for those, pass their file")
        return numbered, True
    refuse_foreign_files(folder)
    if len(loose := _loose_files(folder)) == 1:
        return [Step(folder if step_number(folder.name) is not None else loose[0])], False
    names = _model_folders(folder)
    if loose or not depth or len(names) > 32:
        return None
    inner = [found for name in names if (found := _search(folder / name, wants_run, notes, depth - 1))]
    if len(inner) > 1:
        places = some(steps[0].place.parent if is_run else steps[0].place for steps, is_run in inner)
        raise CheckpointError(f"{folder} is not a checkpoint, but holds several: {places}. Pass one of them.")
    return inner[0] if inner else None


def trainer_state(folder: Place) -> dict[str, Any]:
    """Trainer's record, or nothing if it is absent or damaged: the weights do not depend on it."""
    try:
        state = read_json(folder / "trainer_state.json") if (folder / "trainer_state.json").is_file() else {}
    except CheckpointError:
        return {}
    return {key: value for key, value in state.items() if key != "global_step" or isinstance(value, int)}


def best_step(steps: list[Step]) -> int:
    """The step that Trainer judged best, by its latest record."""
    folders = [steps[0].place.parent, *(step.place for step in steps)]
    for state in sorted(map(trainer_state, folders), key=lambda state: state.get("global_step", 0), reverse=True):
        named = str(state.get("best_model_checkpoint") or "").replace("\\", "/").rstrip("/").rpartition("/")[2]
        if isinstance(best := state.get("best_global_step") or step_number(named), int):
            return best
    raise CheckpointError(
        f"No trainer_state.json in {steps[0].place.parent} records a best step, which takes metric_for_best_model "
        "and an evaluation. Pass --step with a number."
    )
