"""Noticing a run's steps as they are saved, and keeping their files open so that rotation cannot take them."""

import shutil
import threading
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

from fsdp_convert.checkpoint.file_names import SIDE_FOLDERS, FileKind, file_kind
from fsdp_convert.checkpoint.search import find_steps
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import size_text
from fsdp_convert.publish.identity import sidecar_files, write_mark
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

POLL_SECONDS = 0.2
BUCKET_POLL_SECONDS = 5.0  # each look costs requests
QUIET_SECONDS = 2.0  # trainers and callbacks write side files after the weights
_LONGEST_PAUSE_SECONDS = 60.0  # between looks into a step that has long been unchanged

Files = dict[str, tuple[int, str]]  # each file's size and `write_mark`, by its path


@dataclass
class NewStep:
    """A step as it was when it, or a file that it shares with its run, last changed."""

    step: Step  # on a snapshot of its own, which holds its files open
    files: Files
    unfinished: str | None  # how its trainer shows that the save has not finished
    earlier: list[Files]  # its files at earlier times when nothing was writing to them
    given_up: str | None = None  # why its files were closed before it could be converted

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())

    def first_writes(self, files: list[Place]) -> set[str]:
        """The marks that these files had when they were first seen all at their present sizes."""
        for seen in self.earlier:
            if all(file.path in seen and seen[file.path][0] == file.size for file in files):
                return {seen[file.path][1] for file in files}
        return set()

    def close(self) -> None:
        self.step.place.store.close_files()


@dataclass
class _Known:
    """What is remembered about a step for as long as it exists."""

    files: Files = field(default_factory=dict)
    earlier: dict[object, Files] = field(default_factory=dict)  # the first quiet listing with each set of sizes
    unfinished: str | None = None
    changed_at: float = 0.0
    looked_at: float = 0.0
    waiting: NewStep | None = None

    @property
    def is_quiet(self) -> bool:
        return self.looked_at - self.changed_at >= QUIET_SECONDS


class StepPoller:
    """Polls a run folder from a thread, so that steps are held even while an earlier one is being converted."""

    def __init__(self, run_folder: Place) -> None:
        self.run_folder = run_folder
        self.problem: CheckpointError | None = None  # why the last look found no steps
        self.newest: str | None = None  # the name of the latest step that a look has found
        self._known: dict[str, _Known] = {}  # by path, in the order of training
        self._deleted: list[NewStep] = []
        self._changed_at = time.monotonic()
        self._failure: BaseException | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "StepPoller":
        self.look()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join()
        for new_step in self.waiting():
            new_step.close()

    def waiting(self) -> list[NewStep]:
        with self._lock:
            return [*self._deleted, *(known.waiting for known in self._known.values() if known.waiting)]

    def exists(self, step: Step) -> bool:
        with self._lock:
            return step.place.path in self._known

    def take(self, busy: Container[str]) -> NewStep | None:
        """The earliest step that nothing is writing to, for the caller to close. It comes again if it changes.

        The steps named in `busy` keep waiting.
        """
        if self._failure:
            raise self._failure
        with self._lock:
            for at, deleted in enumerate(self._deleted):
                if deleted.step.name not in busy:
                    return self._deleted.pop(at)
            for known in self._known.values():
                if known.waiting and known.is_quiet and known.waiting.step.name not in busy:
                    new_step, known.waiting = known.waiting, None
                    return new_step
        return None

    def _poll(self) -> None:
        try:
            while not self._stopping.wait(self._pause()):
                self.look()
        except BaseException as error:
            self._failure = error

    def _pause(self) -> float:
        """Shorter just after a change, since a run that saves often also deletes soon."""
        if not self.run_folder.local:
            return BUCKET_POLL_SECONDS
        return min(POLL_SECONDS, max(POLL_SECONDS / 10, (time.monotonic() - self._changed_at) / 20))

    def look(self, *, into_all: bool = False) -> None:
        """List the run folder afresh. The longer a step has been unchanged, the more rarely its files are listed."""
        with self._lock:
            folder, now = self.run_folder.snapshot(), time.monotonic()
            try:
                steps, is_run = find_steps(folder, True, Notes())
                steps, self.problem = [step for step in steps if is_run or step.number is not None], None
            except CheckpointError as error:
                steps, self.problem = [], error
            found = {step.place.path: step for step in steps}
            if steps and steps[-1].place.path not in self._known:  # Trainer may delete its last step, to keep the best
                self.newest = steps[-1].name
            with suppress(CheckpointError):  # a bucket that does not answer has not lost its steps
                self._forget_deleted(folder, found)
            known = {path: self._known.pop(path, _Known()) for path in found}
            self._known |= known
            for path, step in found.items():
                age, since = now - known[path].changed_at, now - known[path].looked_at
                if into_all or since >= min(_LONGEST_PAUSE_SECONDS, (age - QUIET_SECONDS) / 10):
                    with suppress(CheckpointError):
                        self._look_into(step.snapshot(), known[path], now)
            self._spare_the_disk()

    def _forget_deleted(self, folder: Place, found: dict[str, Step]) -> None:
        for place in [Place(folder.store, path) for path in self._known if path not in found]:
            if place.name not in place.parent.entries and (new_step := self._known.pop(place.path).waiting):
                self._deleted.append(new_step)

    def _look_into(self, step: Step, known: _Known, now: float) -> None:
        # The limit on open files may not allow all, and a conversion needs the optimizer's least.
        places = sorted(
            step.files(), key=lambda file: file_kind(file.relative_to(step.place)) is FileKind.TRAINING_STATE
        )
        run = step.place.parent
        for folder in [run, *(run / name for name in SIDE_FOLDERS if name in run.entries)]:
            places += sidecar_files(folder)
        files = {file.path: (file.size, write_mark(file)) for file in places}
        was_quiet, known.looked_at = known.is_quiet, now
        has_finished = known.unfinished and not step.why_unfinished()
        if known.changed_at and files.items() <= known.files.items() and not has_finished:  # the same, or being deleted
            return
        has_lost_files = not files.keys() >= known.files.keys() and not has_finished
        if known.waiting and has_lost_files and sum(size for size, _ in files.values()) < known.waiting.size:
            return  # it gained a file just before its deletion began, and what is held is the better copy
        step.place.store.hold(files)
        known.unfinished = step.why_unfinished()
        if known.waiting:
            known.waiting.close()
        if was_quiet:
            sizes = tuple((path, size) for path, (size, _) in known.files.items())
            known.earlier.setdefault(sizes, known.files)
        known.files, known.changed_at, self._changed_at = files, now, now
        known.waiting = NewStep(step, files, known.unfinished, [*known.earlier.values()])

    def _spare_the_disk(self) -> None:
        """Deleted steps that wait still take their space, and that must not make the trainer's next save fail."""
        held = [new_step for new_step in self._deleted if not new_step.given_up]
        if held and self.run_folder.local:
            with suppress(OSError):
                usage = shutil.disk_usage(self.run_folder.local)
                if usage.total and usage.free < 2 * held[0].size:
                    held[0].close()
                    held[0].given_up = f"its disk had only {size_text(usage.free)} free for training's next save"
