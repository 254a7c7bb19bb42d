"""Where an output goes: `stage()` gives a place to write it, and `commit()` makes it appear whole."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.distributed.group import Broken
from fsdp_convert.distributed.interrupt import Terminated, uninterrupted
from fsdp_convert.engine.writer import differing_file
from fsdp_convert.errors import CheckpointError, ConversionError, OutputError, VerificationError
from fsdp_convert.formats.contents import digest_of
from fsdp_convert.messages import some
from fsdp_convert.options import LEVELS, OutputOptions, declared
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish import protection
from fsdp_convert.publish.folder import FolderStage, is_file_system, remove_probes, work_folder, writing_to
from fsdp_convert.publish.identity import Identity
from fsdp_convert.publish.record import (
    Record,
    file_entry,
    file_faults,
    library_versions,
    read_record,
    without_folders,
)
from fsdp_convert.publish.staging import Stage
from fsdp_convert.reports import Check, Notes
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place
from fsdp_convert.tensors.dtypes import dtype_name

_BROKEN_URL = re.compile(r"(?!file://)\w\w+:/")
_LIBRARY_STAMPS = ("transformers_version", "peft_version", "_diffusers_version")
_TRAINER_SETTINGS = ("train_batch_size", "save_steps", "eval_steps", "logging_steps", "stateful_callbacks")


class Destination:
    """A folder, or a prefix in a bucket."""

    def __init__(self, output: str, options: OutputOptions) -> None:
        self.options = options
        self.notes = Notes()  # about the destination and not the model, so they stay out of the record
        self.existing: Record | None = None  # of the output there, if --skip-existing may keep that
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
        """Report a failed read as the output's. A store raises `CheckpointError`, whatever the file is."""
        try:
            yield
        except CheckpointError as error:
            raise OutputError(str(error)) from error
        except OSError as error:
            raise OutputError(f"{error.filename} cannot be read: {error.strerror}. Choose another -o.") from error

    def look(self) -> None:
        """Refuse a destination that has files, unless they may be replaced, or --skip-existing may keep them."""
        if self.options.skip_existing:
            with self._reading(), suppress(VerificationError):
                self.existing = read_record(self.place.snapshot())
        if not self.existing:
            self.require_replaceable()

    def is_up_to_date(self, identity: Identity) -> bool:
        """Whether its record alone shows that nothing is left to do."""
        return self._was_made_from(identity) and not self.needs_checks()

    def _was_made_from(self, identity: Identity) -> bool:
        if not self.existing or self.existing.identity != identity.digest:
            return False
        return not file_faults(self.place.snapshot(), self.existing, checksums=False)

    def needs_checks(self) -> bool:
        """Whether the existing output was checked less than is now asked."""
        done, wanted = self.existing.options if self.existing else {}, self.options.given()
        default = "forward" if self.existing and self.existing.kind == "model" else "tensors"
        return bool(
            done.get("verify", default) not in LEVELS[LEVELS.index(wanted.get("verify", default)) :]
            or set(done.get("skip_check", ())) - set(self.options.skip_check)
            or any(name in wanted and name not in done for name in ("strict", "peft", "prompt", "text"))
        )

    def holds(self, plan: Plan, identity: Identity) -> bool:
        """Whether the existing output is what the plan would write. Raises if it is not, and may not be replaced."""
        if not (record := self.existing):
            return False
        if self._was_made_from(identity):
            return True
        if not (differing := _differing_file(self.place.snapshot(), record, plan, self.options.threads)):
            return True
        if not self.options.overwrite:
            changed = [
                self.options.flag(name)
                for name, option in declared(self.options).items()
                if option.affects == "output" and record.options.get(name) != identity.options.get(name)
            ]
            hint = f" (it differs in {some(changed)})" if changed and record.identity else ""
            raise OutputError(
                f"{self} exists, but --skip-existing does not keep it: its {differing} is not what this conversion "
                f"gives{hint}. Add --overwrite to replace it, or choose another -o."
            )
        self.require_replaceable()
        return False

    def require_replaceable(self) -> None:
        with self._reading():
            protection.require_replaceable(self.place, self.options.overwrite)

    def protect_base(self, plan: Plan) -> None:
        """A base that the checkpoint names is known only from the plan."""
        for base in plan.skeleton.base.chain:
            protection.protect_input(self.place, "the base", base.folder if base.whole else base.named_folder)

    def require_room(self, plan: Plan) -> None:
        """For a dry run, which opens no stage."""
        if self.place.local:
            protection.check_space(Path(self._label), plan.size)

    def _new_stage(self, key: str) -> Stage:
        place = self.place
        if place.local is not None:
            with writing_to(self):
                real = Path(os.path.realpath(place.local))
                if is_file_system(work := work_folder(real)):
                    return FolderStage(self._label, real, work, key)
                if work.parent != real:
                    remove_probes(work)
        from fsdp_convert.publish.bucket import BucketStage

        return BucketStage(self._label, place, key)

    @contextmanager
    def stage(self, sizes: dict[str, int], identity: str) -> Iterator[Stage]:
        """Nothing appears at the destination unless `commit` is called.

        Nothing else is left either, unless the job is pre-empted or loses a rank. Then the finished shards stay for
        the next run with the same `identity` and the same libraries.
        """
        key = digest_of([identity, *library_versions().values()])[:32]
        stage, may_go_on = self._new_stage(key), False
        with stage.owned():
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
                uninterrupted(partial(stage.close, keep_finished=may_go_on))

    def commit(self, stage: Stage, record: Record) -> None:
        stage.write_record(record)
        self.require_replaceable()  # again, since hours may have passed
        with self._reading():
            replacement = protection.plan_replacement(self.place, record.files)
        uninterrupted(partial(stage.publish, record, replacement))
        if kept := dict.fromkeys(name.partition(posixpath.sep)[0] for name in replacement.kept):
            self.notes.add("note", "files-kept", f"kept what is no part of the model: {some(kept, 8)}")
        if renamed := [f"{old} to {new}" for old, new in replacement.renamed.items()]:
            self.notes.add(
                "note", "files-renamed", f"renamed what would replace or mix with the new files: {some(renamed, 8)}"
            )

    def _work(self) -> Place:
        """The folder of its stage, as it is now."""
        if local := self.place.local:
            return Place(LocalStore(), str(work_folder(Path(os.path.realpath(local)))))
        return self.place.snapshot() / protection.WORK_SUFFIX

    def is_half_published(self) -> bool:
        with self._reading():
            return (self._work() / Stage.JOURNAL).is_file()

    def recover(self) -> None:
        """Finish or undo what a killed run left. Refuse if that run is still alive."""
        with self._reading():
            work = self._work()
            if self.options.dry_run or not (work.local.is_dir() if work.local else work.entries):
                return
        stage = self._new_stage("recovery")
        with stage.owned():
            uninterrupted(partial(stage.close, keep_finished=True))


def open_destination(output: str, sources: Sequence[Checkpoint], options: OutputOptions) -> Destination:
    """Refuse an output that would replace an input or the user's files. Nothing is written."""
    destination = Destination(output, options)
    for source in sources:
        protection.protect_checkpoint(destination.place, source.place)
    for what, path in (("the base", options.base), ("the tokenizer", options.tokenizer)):
        if path is not None:
            protection.protect_input(destination.place, what, open_place(os.fspath(path), LocalStore()))
    if options.dry_run or not destination.is_half_published():  # which can be judged only after recovery
        destination.look()
    return destination


def _differing_file(folder: Place, record: Record, plan: Plan, threads: int | None) -> str | None:
    """A file in which an output differs from the plan, if any. The weights are read last."""
    if unshared := record.files.keys() ^ plan.file_sizes().keys():
        return min(unshared)
    for name, data in plan.side_files.items():
        if not (folder / name).is_file() or _meaning(name, (folder / name).read()) != _meaning(name, data):
            return name
    for tensor_file in plan.tensor_files:
        if (folder / tensor_file.path).size != tensor_file.size:
            return tensor_file.path
    plan.skeleton.base.fetch(plan.tensors())
    try:
        return differing_file(plan, folder, threads)
    finally:
        folder.store.close_files()


def _meaning(name: str, data: bytes) -> Any:
    """A config is the same whichever version of its library stamped it. Users edit the settings in Trainer's state."""
    with suppress(ValueError, AttributeError):
        if name.endswith(("config.json", "trainer_state.json")):
            ignored = _LIBRARY_STAMPS if name.endswith("config.json") else _TRAINER_SETTINGS
            return {key: value for key, value in json.loads(data).items() if key not in ignored}
    return data


def make_record(
    plan: Plan, identity: Identity, checksums: dict[str, int], options: OutputOptions, checks: list[Check]
) -> Record:
    """`checksums` are those of the written files."""
    skeleton = plan.skeleton
    base = None if skeleton.base.is_own_config else skeleton.base
    paths = [place.path for source in skeleton.sources for place in (source.place, source.place.parent)]
    paths += [link.name for link in base.chain] if base else []
    paths += [str(Path(value).expanduser().absolute()) for value in options.paths().values()]
    private = ("prompt", "text")  # the user's own text and its path are not published
    about_checks = {name: value for name, value in options.given(affecting="checks").items() if name not in private}

    def published(finding: Any) -> dict[str, str]:
        return {key: without_folders(text, paths) for key, text in asdict(finding).items()}

    return Record(
        kind=plan.kind,
        source=identity.sources[-1],
        base=base.describe() if base else None,
        model_class=skeleton.architecture.class_name or None,
        dtype=dtype_name(plan.dtype) if plan.dtype else None,
        options=identity.options | about_checks,
        files={path: file_entry(size, checksums[path]) for path, size in plan.file_sizes().items()},
        notes=[published(note) for note in skeleton.notes],
        checks=[published(check) for check in checks if check.name != "prompt"],
        versions=library_versions(),
        usage=plan.usage,
        library=skeleton.architecture.library,
        sources=identity.sources if len(identity.sources) > 1 else [],
        identity=identity.digest,
        rounding=plan.rounding,
    )
