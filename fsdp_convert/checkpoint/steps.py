"""A run's steps, in the order of training, and the signs that one of them is unfinished."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, Position, is_archive, is_scratch, is_secondary, position_of
from fsdp_convert.checkpoint.layouts import (
    file_layout,
    is_export,
    loose_files,
    read_marker,
    refuse_foreign_files,
    zero_save,
)
from fsdp_convert.checkpoint.models import Model, Priority, find_models, walk
from fsdp_convert.checkpoint.trainers import TRAINERS, detect_trainer
from fsdp_convert.formats.damage import Unfinished, read_json_or_nothing
from fsdp_convert.formats.zero import is_zero
from fsdp_convert.storage.store import Place

_UNNUMBERED = re.compile(r"((checkpoint|ckpt|model)[-_])?(last|latest|final|best)([-_.].*)?", re.IGNORECASE)
_LAST_FILE = re.compile("|".join(trainer.last_file for trainer in TRAINERS if trainer.last_file))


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
        if own and own.done_marker and own.done_marker not in entries and self._run_writes(own.done_marker):
            return f"it lacks {own.done_marker}"
        for name in sorted({name for other in like for name in other.place.entries if _LAST_FILE.fullmatch(name)}):
            if not (read_json_or_nothing(self.place / name) if name.endswith(".json") else entries.get(name)):
                return f"its {name} is absent or cut short"
        return self.tracker_says

    def _run_writes(self, marker: str) -> bool:
        """Whether the run's first step has a marker. A script can turn that off, or only resemble its trainer."""
        steps = RunFolder(self.place.parent).steps if position_of(self.place.name) else []
        return bool(steps) and marker in steps[0].place.entries


class RunFolder:
    """A folder's entries, sorted once into numbered steps, unnumbered checkpoints and the rest."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._entries: defaultdict[Position | None, list[str]] = defaultdict(list)
        for name in folder.entries:
            if not is_scratch(name):
                self._entries[position_of(name)].append(name)
        candidates = [*folder.folders(), *loose_files(folder)]
        if zero_save(folder):  # that save is the folder's own weights, as when Trainer's last save goes into its run
            candidates = [name for name in folder.folders() if not is_zero(folder / name)]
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
        """The entries that can matter to a step: its own, the first step's, and those of no step, such as a config."""
        positions = {None, step.position, self.steps[0].position if self.steps else None}
        return [name for position in positions for name in self._entries[position]]

    def unnumbered(self) -> list[Step]:
        """Checkpoints such as `final/` and `last.ckpt`, less exports and links to the run's steps."""
        steps = [step for step in map(self._step, self.unnumbered_names) if not _is_link(step.place)]
        return [step for step in steps if step.models and not is_export(step.place)]

    def _step(self, name: str) -> Step:
        late = [f"{file} says that {last} finished last" for file, last in self._trackers if _is_later(name, last)]
        return Step(self.folder / name, run=self, tracker_says=late[0] if late else None)

    @cached_property
    def _trackers(self) -> list[tuple[str, str]]:
        """Each file in which a trainer records its last finished step, with that step's number or name."""
        files = [trainer.tracker for trainer in TRAINERS if trainer.tracker in self.folder.entries]
        return [(file, read_marker(self.folder / file)) for file in files]

    def _is_made_from_a_step(self, step: Step) -> bool:
        """Whether a folder is one such as `checkpoint-500-merged` or `checkpoint-500-logs`, beside `checkpoint-500`."""
        name = step.place.name
        starts = {name[: gap.start()] for gap in re.finditer(r"[-_. ]", name)}
        return bool(starts.intersection(self._entries[step.position])) and (is_export(step.place) or not step.models)


def _is_later(name: str, last: str) -> bool:
    """Whether a step comes after the one that a tracker gives. A name tells only of the steps that are named alike."""
    ours, theirs = position_of(name), position_of(last)
    if not (ours and theirs and (last.isdecimal() or _words(last) == _words(name))):
        return False
    if ours.epoch is not None and theirs.epoch is not None and ours.epoch != theirs.epoch:
        return ours.epoch > theirs.epoch
    return (ours.step or 0) > (theirs.step or 0)


def _words(name: str) -> str:
    return re.sub(r"\d", "", name)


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
    ties = (not is_secondary(name), -len(_words(name)), [int(run) for run in re.findall(r"\d+", name)])
    return position.unit, epoch, position.step or 0, position.dates[:1], *ties


def trainer_state(folder: Place) -> dict[str, Any]:
    """Trainer's record, or nothing if it is absent or damaged: the weights do not depend on it."""
    state = read_json_or_nothing(folder / "trainer_state.json")
    return {key: value for key, value in state.items() if key != "global_step" or isinstance(value, int)}
