"""Noticing a run's steps as they are saved, and keeping their files open so that rotation cannot take them."""

import posixpath
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fsdp_convert.checkpoint.file_names import read_by_loaders
from fsdp_convert.checkpoint.steps import Step, find_steps
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import size_text
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

POLL_SECONDS = 0.2
BUCKET_POLL_SECONDS = 5.0  # each look costs requests
QUIET_SECONDS = 2.0  # trainers and callbacks write side files after the weights
_LONGEST_PAUSE_SECONDS = 60.0  # between looks into a step that has long been unchanged
_SIDE_FILES = (".json", ".jinja", ".model", ".txt", ".md")  # a callback may write the trainer's again

Stamps = dict[str, tuple[int, float | None]]  # each file's size and time, by its path


def is_optimizer_file(file: Place, step: Step) -> bool:
    """A guess from its path, for a step whose index has not been read."""
    return "/optim" in file.path.removeprefix(step.place.path)


@dataclass
class Arrival:
    """A step as it was when it last gained a file, or one of its files changed."""

    step: Step  # on a snapshot of its own, which holds its files open
    stamps: Stamps
    earlier: Stamps  # as they were when this step was last taken
    is_deleted: bool = False
    given_up: str | None = None  # why its files were closed before it could be converted

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.stamps.values())

    @property
    def changed(self) -> list[str]:
        return [path for path, stamp in self.stamps.items() if self.earlier.get(path) != stamp]

    @property
    def is_same_save(self) -> bool:
        """A file of tensors that was written again without growing belongs to another save."""
        rewritten = (path for path in self.changed if path in self.earlier and not path.endswith(_SIDE_FILES))
        return bool(self.earlier) and all(self.stamps[path][0] > self.earlier[path][0] for path in rewritten)

    @property
    def changes_the_model(self) -> bool:
        """Whether a file has changed that would go into the output, such as a tokenizer."""
        return bool(read_by_loaders(map(posixpath.basename, self.changed), ()))

    def close(self) -> None:
        self.step.place.store.close_files()


@dataclass
class _Known:
    """What is remembered about a step for as long as it exists."""

    stamps: Stamps = field(default_factory=dict)
    changed_at: float = 0.0
    looked_at: float = 0.0
    waiting: Arrival | None = None
    taken: Stamps = field(default_factory=dict)


class Arrivals:
    """Polls a run folder from a thread, so that steps are held even while an earlier one is being converted."""

    def __init__(self, run_folder: Place) -> None:
        self.run_folder = run_folder
        self.problem: CheckpointError | None = None  # why the last look found no steps
        self._known: dict[str, _Known] = {}  # by path, in the order of training
        self._deleted: list[Arrival] = []
        self._changed_at = time.monotonic()
        self._failure: BaseException | None = None
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "Arrivals":
        self.look()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join()
        for arrival in self.waiting():
            arrival.close()

    def waiting(self) -> list[Arrival]:
        with self._lock:
            return [*self._deleted, *(known.waiting for known in self._known.values() if known.waiting)]

    def exists(self, step: Step) -> bool:
        with self._lock:
            return step.place.path in self._known

    def take(self) -> Arrival | None:
        """The earliest step that nothing is writing to, for the caller to close. It comes again if it changes."""
        if self._failure:
            raise self._failure
        with self._lock:
            if self._deleted:
                return self._deleted.pop(0)
            for known in self._known.values():
                if known.waiting and known.looked_at - known.changed_at >= QUIET_SECONDS:
                    arrival, known.waiting, known.taken = known.waiting, None, known.stamps
                    return arrival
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
            if place.name not in place.parent.entries and (arrival := self._known.pop(place.path).waiting):
                arrival.is_deleted = True
                self._deleted.append(arrival)

    def _look_into(self, step: Step, known: _Known, now: float) -> None:
        # The limit on open files may not allow all, and a conversion needs the optimizer's least.
        files = sorted(step.files(), key=lambda file: is_optimizer_file(file, step))
        stamps = {file.path: (file.size, file.modified) for file in files}
        known.looked_at = now
        if known.changed_at and stamps.items() <= known.stamps.items():  # unchanged, or being deleted
            return
        has_lost_files = not stamps.keys() >= known.stamps.keys()
        if known.waiting and has_lost_files and sum(size for size, _ in stamps.values()) < known.waiting.size:
            return  # it gained a file just before its deletion began, and what is held is the better copy
        step.place.store.hold(stamps)
        if known.waiting:
            known.waiting.close()
        known.stamps, known.changed_at, self._changed_at = stamps, now, now
        known.waiting = Arrival(step, stamps, known.taken)

    def _spare_the_disk(self) -> None:
        """Deleted steps that wait still take their space, and that must not make the trainer's next save fail."""
        held = [arrival for arrival in self._deleted if not arrival.given_up]
        if held and self.run_folder.local:
            with suppress(OSError):
                usage = shutil.disk_usage(self.run_folder.local)
                if usage.total and usage.free < 2 * held[0].size:
                    held[0].close()
                    held[0].given_up = f"its disk had only {size_text(usage.free)} free for training's next save"
