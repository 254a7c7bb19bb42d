"""From whatever path the user gave to the checkpoints that it stands for."""

import re
from dataclasses import dataclass

from fsdp_convert.checkpoint.damage import read_json
from fsdp_convert.checkpoint.foreign import refuse_foreign_files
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
from fsdp_convert.findings import Notes
from fsdp_convert.tensors.store import Place
from fsdp_convert.wording import some

_STEP = re.compile(r"(?:step|checkpoint|ckpt|iter|ba)[-_=]?(\d+)")
_NUMBERED = re.compile(r"(?:(?:epoch|ep)[-_=]?)?(\d+)")
_STANDARD_FILE = re.compile(r"(pytorch_model|model|adapter_model|shard)([-_](fsdp|world_size|rank|\d).*)?\.\w+")


@dataclass(frozen=True)
class Step:
    """One checkpoint, not yet read."""

    place: Place  # its folder, or its only file
    select: str | None = None  # the model that the path itself pointed at

    @property
    def name(self) -> str:
        return self.place.name.rpartition(".")[0] if self.place.is_file() else self.place.name

    @property
    def number(self) -> int | None:
        return step_number(self.place.name)

    def layouts(self) -> list[Layout]:
        if self.place.is_file():
            return [single_file(self.place)]
        if not (layouts := find_layouts(self.place)):
            refuse_foreign_files(self.place, depth=1)
            if len(loose := _loose_files(self.place)) == 1:
                return [single_file(loose[0])]
            raise CheckpointError(f"{self.place} holds no weights: its save did not finish. Use another step.")
        return layouts


def step_number(name: str) -> int | None:
    numbers = _STEP.findall(name) or (_NUMBERED.findall(name) if _NUMBERED.fullmatch(name) else [])
    return int(numbers[-1]) if numbers and not name.startswith((".", "hf-", "tmp-")) else None


def _loose_files(folder: Place) -> list[Place]:
    return [folder / name for name in folder.files() if name.endswith(WEIGHT_SUFFIXES) and not NOT_WEIGHTS.match(name)]


def _numbered(folder: Place) -> list[Step]:
    steps = [Step(place) for place in [*(folder / name for name in folder.folders()), *_loose_files(folder)]]
    return sorted((step for step in steps if step.number is not None), key=lambda step: step.number or 0)


def find_steps(place: Place, wants_run: bool, notes: Notes) -> tuple[list[Step], bool]:
    """The checkpoints at a path, in the order of training, and whether the path is a run folder."""
    if not place.entries and place.is_file():
        standalone = place.name.endswith(WEIGHT_SUFFIXES) and not NOT_WEIGHTS.match(place.name)
        if standalone and not (_STANDARD_FILE.fullmatch(place.name) and find_layouts(place.parent)):
            refuse_foreign_files(place.parent)
            return [Step(place)], False
        index = re.fullmatch(r"(?:pytorch_)?model(?:_fsdp)?_(\d+)(?:_rank\d+)?\.\w+", place.name)
        if index:
            return [Step(place.parent, index[1])], False
        place = place.parent
    if match := MODEL_FOLDER.fullmatch(place.name):
        return [Step(place.parent, match[1])], False
    if OPTIMIZER_FOLDER.fullmatch(place.name) and find_layouts(place.parent):
        return [Step(place.parent)], False
    if place.name in ("actor", "critic") and step_number(place.parent.name) is not None:
        return [Step(place.parent, place.name)], False
    if found := _search(place, wants_run, notes, depth=2):
        return found
    refuse_foreign_files(place, depth=2)
    if not place.entries:
        state = "is empty or unreadable" if place.name in place.parent.entries else "does not exist"
        raise CheckpointError(f"{place} {state}. Pass the checkpoint folder that the trainer wrote.")
    raise CheckpointError(
        f"{place} is not a checkpoint: it holds {some(sorted(place.entries), 6)}. Pass a run folder, a checkpoint "
        "folder (with pytorch_model_fsdp_0/, .distcp files or per-rank files), or one weights file."
    )


def _search(folder: Place, wants_run: bool, notes: Notes, depth: int) -> tuple[list[Step], bool] | None:
    numbered = _numbered(folder)
    if find_layouts(folder) and not (wants_run and numbered):
        if numbered:
            notes.add("note", f"{folder} has weights of its own, which are used; --step picks a checkpoint inside it")
        return [Step(folder)], False
    refuse_foreign_files(folder)
    if numbered:
        return numbered, True
    if len(loose := _loose_files(folder)) == 1:
        return [Step(folder if step_number(folder.name) is not None else loose[0])], False
    names = [name for name in folder.folders() if not name.startswith((".", "hf-")) and name != "resume"]
    if loose or not depth or len(names) > 32:
        return None
    inner = [found for name in names if (found := _search(folder / name, wants_run, Notes(), depth - 1))]
    if len(inner) > 1:
        places = some(steps[0].place.parent if is_run else steps[0].place for steps, is_run in inner)
        raise CheckpointError(f"{folder} is not a checkpoint, but holds several: {places}. Pass one of them.")
    return inner[0] if inner else None


def best_step(steps: list[Step]) -> int:
    """The step that Trainer judged best, by its latest record."""
    for place in [steps[0].place.parent, *(step.place for step in reversed(steps))]:
        if (file := place / "trainer_state.json").is_file():
            state = read_json(file)
            named = str(state.get("best_model_checkpoint") or "").replace("\\", "/").rstrip("/").rpartition("/")[2]
            best = state.get("best_global_step") or step_number(named)
            if isinstance(best, int):
                return best
    raise CheckpointError(
        f"No trainer_state.json in {steps[0].place.parent} records a best step, which takes metric_for_best_model "
        "and an evaluation. Pass --step with a number."
    )
