"""Where an output goes: `stage()` gives a place to write it, and `commit()` makes it appear whole."""

import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import CheckpointError, ConversionError, OutputError
from fsdp_convert.messages import some
from fsdp_convert.options import OutputOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish import protection
from fsdp_convert.publish.folder import FolderStage, is_file_system, work_folder, writing_to
from fsdp_convert.publish.record import Record
from fsdp_convert.publish.reuse import Verdict, judge_existing
from fsdp_convert.publish.staging import Stage
from fsdp_convert.ranks.group import Broken
from fsdp_convert.ranks.interrupt import Terminated
from fsdp_convert.reports import Notes
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place

_BROKEN_URL = re.compile(r"(?!file://)\w\w+:/")


class Destination:
    """A folder, or a prefix in a bucket."""

    def __init__(self, output: str, options: OutputOptions) -> None:
        self.options = options
        self.notes = Notes()  # about the destination and not the model, so they stay out of the record
        self.is_kept = False  # it holds the wanted output, which only has to be checked
        if output.startswith("hf://"):
            raise OutputError(f"-o cannot be {output}. Write to a folder or a bucket, and add --push-to-hub.")
        if is_url(output):
            with self._reading():
                self.place = open_place(output, LocalStore())
            self._label = str(self.place)
        elif _BROKEN_URL.match(output):
            raise OutputError(
                f"-o {output} is neither a URL nor a likely folder. Write a URL as in s3://bucket/name, and in Python "
                f"pass it as a str, since Path drops a slash. For a folder of that name, write ./{output}."
            )
        else:
            path = Path(output.removeprefix("file://")).expanduser()
            self.place, self._label = Place(LocalStore(), str(path.absolute())), str(path)

    def __str__(self) -> str:
        return self._label

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A store takes whatever it cannot read for a checkpoint."""
        try:
            yield
        except CheckpointError as error:
            raise OutputError(str(error)) from error
        except OSError as error:
            raise OutputError(f"{error.filename} cannot be read: {error.strerror}. Choose another -o.") from error

    def is_up_to_date(self, sources: Sequence[Checkpoint]) -> bool:
        """Whether nothing is left to do. Raises if it holds another output, which may not be replaced."""
        with self._reading():
            is_empty = not protection.contents(self.place)
        if is_empty:
            return False
        verdict = judge_existing(self.place.snapshot(), sources, self.options, self.notes)
        if isinstance(verdict, str) and not self.options.overwrite:
            raise OutputError(
                f"{self} exists, but --skip-existing does not keep it: {verdict}. "
                "Add --overwrite to replace it, or choose another -o."
            )
        self.is_kept = verdict is Verdict.UNCHECKED
        return verdict is Verdict.UP_TO_DATE

    def require_replaceable(self) -> None:
        if not self.is_kept:
            with self._reading():
                protection.require_replaceable(self.place, self.options.overwrite)

    def require_fit(self, plan: Plan) -> None:
        """Refuse a plan that reads from the destination or, in a dry run, does not fit on its disk."""
        protection.protect_input(self.place, "the base", plan.skeleton.base.folder)
        if self.options.dry_run and self.place.local and not self.is_kept:
            protection.check_space(Path(self._label), plan.size)

    def _new_stage(self, key: str | None) -> Stage:
        place = self.place
        if place.local is not None:
            with writing_to(self):
                real = Path(os.path.realpath(place.local))
                if is_file_system(work := work_folder(real)):
                    return FolderStage(self._label, real, work, key)
                if work.parent != real:
                    shutil.rmtree(work, ignore_errors=True)  # what a killed probe left
        from fsdp_convert.publish.bucket import BucketStage

        return BucketStage(self._label, place, key)

    @contextmanager
    def stage(self, sizes: dict[str, int], key: str | None = None) -> Iterator[Stage]:
        """Nothing appears at the destination unless `commit` is called.

        Nothing else is left either, unless the job is pre-empted or loses a rank. Then the finished shards stay for
        the next run with the same `key`.
        """
        stage, may_go_on = self._new_stage(key), False
        try:
            stage.open()
            stage.require_room(sizes)
            yield stage
        except ConversionError as error:
            error.args = (stage.as_output(str(error)),)
            raise
        except (Terminated, Broken):
            may_go_on = True
            raise
        finally:
            stage.close(keep_finished=may_go_on)

    def commit(self, stage: Stage, record: Record) -> None:
        stage.seal(record)
        self.require_replaceable()  # again, since hours may have passed
        with self._reading():
            replacement = protection.plan_replacement(self.place, record.files)
        stage.publish(record, replacement)
        if kept := dict.fromkeys(name.partition(posixpath.sep)[0] for name in replacement.kept):
            self.notes.add("note", "files-kept", f"kept what is no part of the model: {some(kept, 8)}")
        if renamed := [f"{old} to {new}" for old, new in replacement.renamed.items()]:
            self.notes.add(
                "note", "files-renamed", f"renamed what would replace or mix with the new files: {some(renamed, 8)}"
            )

    def recover(self) -> None:
        """Finish or undo what a killed run left, unless another run is at work there."""
        with suppress(ConversionError, OSError):
            if local := self.place.local:
                is_needed = work_folder(Path(os.path.realpath(local))).is_dir()
            else:  # a bucket has no locks, and only a journal shows that its stage is not simply in use
                is_needed = (self.place.snapshot() / protection.WORK_SUFFIX / Stage.JOURNAL).is_file()
            if is_needed:
                stage = self._new_stage(None)
                stage.acquire()
                stage.close(keep_finished=True)


def open_destination(output: str, sources: Sequence[Checkpoint], options: OutputOptions) -> Destination:
    """Refuse an output that would replace an input, and tidy up after a run that was killed there."""
    destination = Destination(output, options)
    for source in sources:
        protection.protect_checkpoint(destination.place, source.place)
    for what, path in (("the base", options.base), ("the tokenizer", options.tokenizer)):
        if path is not None:
            protection.protect_input(destination.place, what, open_place(os.fspath(path), LocalStore()))
    if not options.dry_run:
        destination.recover()
    return destination
