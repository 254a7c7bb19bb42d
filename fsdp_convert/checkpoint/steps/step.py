"""One checkpoint of a run, as its folder's listing shows it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, is_archive
from fsdp_convert.checkpoint.formats.damage import Unfinished, read_json
from fsdp_convert.checkpoint.layouts.folder import file_layout
from fsdp_convert.checkpoint.layouts.foreign import refuse_foreign_files
from fsdp_convert.checkpoint.layouts.tree import Model, Standing, find_models, relative, walk
from fsdp_convert.checkpoint.steps.names import Progress, progress_of
from fsdp_convert.checkpoint.trainers import TRAINERS, detect_trainer
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place

_LAST_FILE = re.compile("|".join(trainer.last_file for trainer in TRAINERS if trainer.last_file))


def _is_written(file: Place) -> bool:
    with suppress(CheckpointError):
        return file.size > 0 and (not file.name.endswith(".json") or bool(read_json(file)))
    return False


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

    @cached_property
    def progress(self) -> Progress:
        return progress_of(self.place.name) or Progress()

    @property
    def number(self) -> int | None:
        """None for a dated name. Steps that are counted within each epoch share their numbers."""
        return self.progress.number

    @cached_property
    def folders(self) -> list[Place]:
        """Its folder and those within it, less any that are checkpoints of their own."""
        return [] if self.place.is_file() else walk(self.place, lambda name: not progress_of(name))

    @cached_property
    def models(self) -> list[Model]:
        """The likeliest to be the main one is first. There are none while nothing has been saved."""
        if self.place.is_file():
            return [] if is_archive(self.place.name) else [Model(file_layout(self.place), self.place, Standing.OWN)]
        return find_models(self.folders)

    def snapshot(self) -> "Step":
        """The same step, with its files as they are now."""
        return Step(self.place.snapshot(), self.select)

    def files(self) -> list[Place]:
        folders = walk(self.place, lambda name: bool(progress_of(self.place.name)) or not progress_of(name))
        return [self.place] if self.place.is_file() else [at / name for at in folders for name in at.files()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files())

    def why_unfinished(self, like: Iterable["Step"] = ()) -> str | None:
        """The sign by which its trainer shows that its save did not finish, if there is one. Its weights may be whole.

        `like` are other steps of the run. To be resumed from, it needs each trainer's last file that they have.
        """
        folder, files = self.place, [relative(file, self.place) for file in self.files()]
        for trainer in TRAINERS:
            if trainer.unfinished_marker in folder.entries:
                return f"it holds {trainer.unfinished_marker}"
            if trainer.tracker in folder.parent.entries and self.number is not None:
                finished = (folder.parent / trainer.tracker).read().strip()
                if finished.isdigit() and int(finished) < self.number:
                    return f"{trainer.tracker} names step {int(finished)} as the last finished one"
        if (own := detect_trainer(self.name, files, ())) and own.done_marker and own.done_marker not in files:
            return f"it lacks {own.done_marker}"
        for name in {name for other in like for name in other.place.entries if _LAST_FILE.fullmatch(name)}:
            if not _is_written(folder / name):
                return f"its {name} is absent or cut short"
        return None

    def require_models(self) -> list[Model]:
        """Its models, or the reason why it has none."""
        if self.place.is_file() and not self.models:
            raise Unfinished(f"{self.place} is an archive. Unpack it, and pass the folder that comes out.")
        is_known = self.models and self.models[0].standing <= Standing.NAMED
        if not is_known or {".metadata", "common.pt"} <= self.place.entries.keys():
            refuse_foreign_files(self.place, depth=1)
        if models := self.models or find_models(walk(self.place)):  # as in epoch_1/step_500/
            return models
        raise Unfinished(f"{self.place} holds no weights: its save did not finish. Use another step.")
