"""A run's steps: from whatever path the user gave to the checkpoints that it stands for, in the order of training."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fsdp_convert.checkpoint.file_names import (
    COPIES,
    MODEL_FOLDER,
    OPTIMIZER_FOLDER,
    SIDE_FOLDERS,
    WEIGHT_SUFFIXES,
    FileKind,
    Position,
    file_kind,
    is_archive,
    is_scratch,
    is_secondary,
    is_state,
    is_trainers_name,
    may_hold_weights,
    position_of,
)
from fsdp_convert.checkpoint.layouts import (
    file_layout,
    find_layouts,
    is_export,
    laid_out_files,
    loose_files,
    read_marker,
    refuse_foreign_files,
    refuse_foreign_names,
    zero_save,
)
from fsdp_convert.checkpoint.models import Model, Priority, find_models, walk
from fsdp_convert.checkpoint.trainers import TRAINERS, detect_trainer
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import Unfinished, read_json
from fsdp_convert.formats.zero import is_zero
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_UNNUMBERED = re.compile(r"((checkpoint|ckpt|model)[-_])?(last|latest|final|best)([-_.].*)?", re.IGNORECASE)
_LAST_FILE = re.compile("|".join(trainer.last_file for trainer in TRAINERS if trainer.last_file))
_PART_SUFFIXES = (*WEIGHT_SUFFIXES, ".distcp", ".metadata", ".json", ".yaml", ".pkl", ".jinja", ".model", ".txt", ".md")
_MAX_DEPTH, _MAX_INNER_FOLDERS = 2, 32  # of the search for a run below the path that was given
_PASS = (
    "Pass a run folder, a checkpoint folder (with pytorch_model_fsdp_0/, .distcp files or per-rank files), "
    "or one weights file."
)


@dataclass(frozen=True)
class Step:
    """One checkpoint, not yet read."""

    place: Place  # its folder, or its only file
    select: str | None = None  # the model that the path itself pointed at
    run: "RunFolder | None" = field(default=None, compare=False, repr=False)  # the scan that found it
    tracker_says: str | None = None  # how the run's own record shows that it is unfinished

    @property
    def name(self) -> str:
        if MODEL_FOLDER.fullmatch(self.place.name):
            return self.place.parent.name or self.place.name
        return self.place.name.rpartition(".")[0] if self.place.is_file() else self.place.name

    @property
    def position(self) -> Position:
        return position_of(self.place.name) or Position()

    @property
    def number(self) -> int | None:
        """None for a dated name. Steps that are counted within each epoch share their numbers."""
        return self.position.number

    @cached_property
    def folders(self) -> list[Place]:
        """Its folder and those within it, less any that are checkpoints of their own."""
        if self.place.is_file():
            return []
        save = zero_save(self.place)
        return walk(self.place, lambda name: not position_of(name) or self.place / name == save)

    @cached_property
    def models(self) -> list[Model]:
        """The likeliest to be the main one is first. There are none while nothing has been saved."""
        if self.place.is_file():
            return [] if is_archive(self.place.name) else [Model(file_layout(self.place), self.place, Priority.OWN)]
        return find_models(self.folders)

    def require_models(self) -> list[Model]:
        """Its models, or the reason why it has none."""
        if self.place.is_file() and not self.models:
            raise Unfinished(f"{self.place} is an archive. Unpack it, and pass the folder that comes out.")
        if not self.models or self.models[0].priority > Priority.NAMED:
            refuse_foreign_files(self.place, depth=1)
        if models := self.models or find_models(walk(self.place)):  # as in epoch_1/step_500/
            return models
        raise Unfinished(f"{self.place} holds no weights: its save did not finish. Use another step.")

    def snapshot(self) -> "Step":
        """The same step, with its files as they are now. It does not list its run's other steps again."""
        place = self.place.snapshot()
        if self.run:
            place.store.list_only(place.parent.path, self.run.entries_for(self))
        return Step(place, self.select, tracker_says=self.tracker_says)

    def files(self) -> list[Place]:
        if self.place.is_file():
            return [self.place]
        folders = walk(self.place) if position_of(self.place.name) else self.folders
        return [folder / name for folder in folders for name in folder.files()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files())

    def why_unfinished(self, like: Iterable["Step"] = ()) -> str | None:
        """The sign by which its trainer shows that its save did not finish, if there is one. Its weights may be whole.

        `like` are other steps of the run. To be resumed from, it needs each trainer's last file that they have.
        """
        entries = self.place.entries
        for trainer in TRAINERS:
            if trainer.unfinished_marker in entries:
                return f"it holds {trainer.unfinished_marker}"
        own = detect_trainer(self.name, [file.relative_to(self.place) for file in self.files()], ())
        if own and own.done_marker and own.done_marker not in entries:
            return f"it lacks {own.done_marker}"
        for name in sorted({name for other in like for name in other.place.entries if _LAST_FILE.fullmatch(name)}):
            if not (read_json_or_nothing(self.place / name) if name.endswith(".json") else entries.get(name)):
                return f"its {name} is absent or cut short"
        return self.tracker_says


class RunFolder:
    """A folder's entries, sorted once into numbered steps, unnumbered checkpoints and the rest."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._entries: defaultdict[Position | None, list[str]] = defaultdict(list)
        for name in folder.entries:
            if not is_scratch(name):
                self._entries[position_of(name)].append(name)
        candidates = [] if zero_save(folder) else [*folder.folders(), *loose_files(folder)]
        self.unnumbered_names = [name for name in candidates if _UNNUMBERED.fullmatch(name) and not position_of(name)]

        named = [self._step(name) for name in candidates if position_of(name)]
        self.export_names = [step.place.name for step in named if self._is_made_from_a_step(step)]
        exports = set(self.export_names)
        steps = [step for step in named if step.place.name not in exports and _is_checkpoint(step)]
        unpacked = {step.position for step in steps}
        archives = [self._step(name) for name in folder.files() if is_archive(name) and position_of(name)]
        steps += [archive for archive in archives if archive.position not in unpacked]
        by_epoch = all(step.position.epoch is not None for step in steps if step.position.step is not None)
        self.steps = sorted(steps, key=lambda step: _order(step, by_epoch))

    def entries_for(self, step: Step) -> list[str]:
        """The entries that can matter to a step: its own, and those of no step, such as the run's config."""
        return [*self._entries[None], *self._entries[step.position]]

    def unnumbered(self) -> list[Step]:
        """Checkpoints such as `final/` and `last.ckpt`, less exports and links to the run's steps."""
        steps = [step for step in map(self._step, self.unnumbered_names) if not _is_link(step.place)]
        return [step for step in steps if step.models and not is_export(step.place)]

    def _step(self, name: str) -> Step:
        number = (position_of(name) or Position()).number
        late = [f"{file} says that step {last} finished last" for file, last in self._trackers if (number or 0) > last]
        return Step(self.folder / name, run=self, tracker_says=late[0] if late else None)

    @cached_property
    def _trackers(self) -> list[tuple[str, int]]:
        """Each file in which a trainer records its last finished step, with that step."""
        names = [trainer.tracker for trainer in TRAINERS if trainer.tracker in self.folder.entries]
        return [(name, last) for name in names if (last := step_number(read_marker(self.folder / name))) is not None]

    def _is_made_from_a_step(self, step: Step) -> bool:
        """Whether a folder is one such as `checkpoint-500-merged` or `checkpoint-500-logs`, beside `checkpoint-500`."""
        name = step.place.name
        starts = {name[: gap.start()] for gap in re.finditer(r"[-_. ]", name)}
        return bool(starts.intersection(self._entries[step.position])) and (is_export(step.place) or not step.models)


def _is_link(place: Place) -> bool:
    return place.local is not None and place.local.is_symlink()


def _is_checkpoint(step: Step) -> bool:
    """A name with a step or an epoch is enough. A date is not, since whole runs and their logs have dated names."""
    if step.position.unit:
        return True
    if any(map(position_of, step.place.folders())):
        return False
    return not step.place.name[0].isdigit() or bool(step.models)


def _order(step: Step, by_epoch: bool) -> tuple[Any, ...]:
    """Epochs come before steps, since some scripts count steps within each epoch. The plainest of equals is last."""
    position, name = step.position, step.place.name
    epoch = (position.epoch or 0) if by_epoch or position.step is None else 0
    ties = (not is_secondary(name), -len(re.sub(r"\d", "", name)), [int(run) for run in re.findall(r"\d+", name)])
    return position.unit, epoch, position.step or 0, position.dates[:1], *ties


# Which checkpoints a path stands for.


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


# Which of a run's steps --step means.


def step_number(name: str) -> int | None:
    return (position_of(name) or Position()).number


def numbered_step(run: Place, steps: list[Step], number: int, notes: Notes) -> Step:
    """The checkpoint that `--step NUMBER` means."""
    matching = [step for step in steps if step.number == number]
    if not matching:
        numbers = dict.fromkeys(step.number for step in steps if step.number is not None)
        there = some(numbers, 12) or f"not numbered: pass the path of {some(step.name for step in steps)}"
        raise CheckpointError(f"{run} has no step {number}. Its steps are {there}.")
    *others, step = [step for step in matching if step.position.unit == matching[-1].position.unit]
    if any(other.position != step.position for other in others):
        names = some((match.place.name for match in (*others, step)), 12)
        raise CheckpointError(f"{run} has several checkpoints of step {number}: {names}. Pass the path of one.")
    note_later_steps(step, others, notes)
    return step


def note_later_steps(step: Step, others: list[Step], notes: Notes) -> None:
    """Warn of the other checkpoints that may be later than the one that is taken as the last."""
    if later := [other.place.name for other in reversed(others) if _may_be_later(other, step)]:
        text = f"took {step.place.name}, but {some(later)} may be later. To take one of those, pass its path"
        notes.add("warning", "last-step-unclear", text)


def _may_be_later(other: Step, step: Step) -> bool:
    if not position_of(other.place.name):  # such as `final/`
        reached = trainer_state(other.place).get("global_step", math.inf)
        return "best" not in other.name.lower() and bool(reached > (step.number or 0))
    ours, theirs = step.position, other.position
    if ours == theirs:
        return not is_secondary(other.place.name)
    is_dated_later = bool(ours.dates and theirs.dates) and any(theirs.dates[at] > ours.dates[at] for at in (0, -1))
    return ours.unit != theirs.unit or is_dated_later


def best_step(steps: list[Step], notes: Notes) -> int:
    """The step that Trainer judged best, by its latest record. Later steps that this does not cover draw a warning."""
    run = steps[0].place.parent
    of_steps = (_verdict(step.place, step.number or 0) for step in reversed(steps))
    if not (verdicts := list(filter(None, [_verdict(run, 0), next(filter(None, of_steps), None)]))):
        raise CheckpointError(
            f"No trainer_state.json in {run} records a best step, which takes metric_for_best_model "
            "and an evaluation. Pass --step with a number."
        )
    judged, best = max(verdicts)
    if later := [step.name for step in steps if (step.number or 0) > judged and _is_whole(step)]:
        notes.add(
            "warning",
            "best-step-stale",
            f"step {best} was the best up to step {judged}, but {some(later)} may be better: the trainer_state.json "
            "there is damaged, absent or names no best step. Pass --step with a number to choose",
        )
    return best


def _verdict(folder: Place, number: int) -> tuple[int, int] | None:
    """The step of a folder's trainer_state.json, and the best step up to then."""
    state = trainer_state(folder)
    # `best_model_checkpoint` can lag behind `best_global_step`, which older versions do not write.
    named = str(state.get("best_model_checkpoint") or "").replace("\\", "/").rstrip("/").rpartition("/")[2]
    best = state.get("best_global_step") or step_number(named)
    return (state.get("global_step", number), best) if isinstance(best, int) else None


def _is_whole(step: Step) -> bool:
    with suppress(CheckpointError):
        return bool(step.require_models()[0].layout.read())
    return False


def trainer_state(folder: Place) -> dict[str, Any]:
    """Trainer's record, or nothing if it is absent or damaged: the weights do not depend on it."""
    state = read_json_or_nothing(folder / "trainer_state.json")
    return {key: value for key, value in state.items() if key != "global_step" or isinstance(value, int)}


def read_json_or_nothing(file: Place) -> dict[str, Any]:
    with suppress(CheckpointError):
        return read_json(file) if file.is_file() else {}
    return {}
