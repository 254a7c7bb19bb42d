"""The `verify` verb: any converted folder against its own checksums, and against a checkpoint."""

import os
from dataclasses import replace

from fsdp_convert.checkpoint.file_names import read_by_loaders
from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import some
from fsdp_convert.options import ABOUT_AN_ADAPTER, ABOUT_THE_MODEL, StrPath, VerifyOptions, note_ignored
from fsdp_convert.publish.record import RECORD, Record, alpha_is_guessed, check_files, read_record
from fsdp_convert.reports import Notes, Progress, VerifyReport, enforce_strict
from fsdp_convert.storage.remote import open_place
from fsdp_convert.storage.store import LocalStore, Place

_NEED_A_CHECKPOINT = (*ABOUT_THE_MODEL, *ABOUT_AN_ADAPTER, "step", "select", "prompt", "text", "device", "threads")


def verify_folder(output: StrPath, options: VerifyOptions, progress: Progress) -> VerifyReport:
    """Check one output, or each output in a folder of them. Without --against, no torch is imported."""
    folder = open_place(os.fspath(output), LocalStore())
    if not folder.entries:
        raise VerificationError(f"{folder} is not a folder with files in it. Pass the one that the conversion wrote.")
    progress.stage("verifying")
    outputs = _outputs_in(folder)
    if options.against is None:
        note_ignored(options, _NEED_A_CHECKPOINT, "only checksums are compared without --against", notes := Notes())
        report = VerifyReport(output=str(folder), notes=notes)
        if outputs:
            return replace(report, outputs=[check_alone(output, options) for output in outputs])
        return _by_checksums(report, folder, options)
    from fsdp_convert.commands.against import verify_against
    from fsdp_convert.commands.deletion import verify_run
    from fsdp_convert.run import Run

    if outputs:
        return verify_run(folder, outputs, options.against, options, Run(progress=progress))
    record = read_record(folder)
    # The tensors come first, because their comparison names a tensor where a checksum can only name a file.
    report = verify_against(folder, options.against, record, options, Run(progress=progress))
    return with_checksums(report, folder, record, options)


def check_alone(folder: Place, options: VerifyOptions) -> VerifyReport:
    """Check one of several outputs by its checksums. A failure goes in the report."""
    report = VerifyReport(output=str(folder))
    try:
        return _by_checksums(report, folder, options)
    except VerificationError as error:
        return replace(report, error=str(error))
    finally:
        folder.store.close_files()


def with_checksums(report: VerifyReport, folder: Place, record: Record | None, options: VerifyOptions) -> VerifyReport:
    """Add the check of the recorded files, which is the last, and so apply --strict."""
    notes, checks = Notes(report.notes), report.checks
    if record:
        checks = [check_files(folder, record), *checks]
        if added := read_by_loaders(_file_names(folder) - {RECORD, *record.files}, record.files):
            notes.add(
                "warning",
                "foreign-files",
                f"{some(added)}: not written by this conversion, yet a loader may read it. Move it away",
            )
    if options.strict:
        enforce_strict(notes, checks)
    return replace(report, checks=checks, notes=list(notes))


def _by_checksums(report: VerifyReport, folder: Place, options: VerifyOptions) -> VerifyReport:
    if (record := read_record(folder)) is None:
        raise VerificationError(f"{folder} has no {RECORD}, and so no checksums. Pass --against with its checkpoint.")
    notes = Notes(report.notes)
    if alpha_is_guessed(folder, record):
        notes.add(
            "warning",
            "alpha-guessed",
            'the adapter\'s lora_alpha was guessed: correct "lora_alpha" in adapter_config.json',
        )
    return with_checksums(replace(report, notes=notes), folder, record, options)


def _file_names(folder: Place) -> set[str]:
    """Loaders look no deeper than one subfolder."""
    return {*folder.files(), *(f"{inner}/{name}" for inner in folder.folders() for name in (folder / inner).files())}


def _outputs_in(folder: Place) -> list[Place]:
    """The outputs that `--step all` or `watch` wrote into a folder. None if it is an output itself."""
    inner = [folder / name for name in folder.folders() if not name.startswith(".")]
    named = [place for place in inner if place.name.startswith("hf-")]
    if RECORD in folder.entries or (not named and read_by_loaders(folder.files(), ())):
        return []
    return [place for place in inner if place in named or RECORD in place.entries]
