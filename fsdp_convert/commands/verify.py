"""The `verify` verb: any converted folder against its own checksums, and against a checkpoint."""

from dataclasses import replace
from pathlib import Path

from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import counted, some
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.publish.record import RECORD, Record, alpha_is_guessed, check_files, read_record
from fsdp_convert.reports import Check, Notes, VerifyReport, enforce_strict


def verify(output: StrPath, options: VerifyOptions) -> VerifyReport:
    folder = Path(output).expanduser()
    if not folder.is_dir():
        raise VerificationError(f"{folder} is not a folder. Pass the folder that the conversion wrote.")
    record, report = read_record(folder), VerifyReport(output=str(folder))
    if options.against is not None:  # first, because it names tensors where a checksum can only name a file
        from fsdp_convert.commands.against import verify_against
        from fsdp_convert.commands.run import Run

        run = Run()
        report = verify_against(run.place(folder), options.against, record, options, run)
    notes, checks = Notes(report.notes), report.checks
    if record:
        checks = [_check_files(folder, record, notes), *checks]
    if options.against is None:
        if not record:
            raise VerificationError(
                f"{folder} has no {RECORD}, and so no checksums. Pass --against with its checkpoint."
            )
        _warn_without_checkpoint(folder, record, options, notes)
    if options.strict:
        enforce_strict(notes, checks)
    return replace(report, output=str(folder), checks=checks, notes=list(notes))


def _check_files(folder: Path, record: Record, notes: Notes) -> Check:
    count = check_files(folder, record)
    loadable = {path.name for pattern in ("*.safetensors", "adapter_config.json") for path in folder.glob(pattern)}
    if added := sorted(loadable - record.files.keys()):
        notes.add("warning", f"{some(added)}: not written by this conversion, yet a loader may read it. Move it away")
    return Check("files", "passed", f"{counted(count, 'file')} as written")


def _warn_without_checkpoint(folder: Path, record: Record, options: VerifyOptions, notes: Notes) -> None:
    if alpha_is_guessed(folder, record):
        notes.add("warning", 'the adapter\'s lora_alpha was guessed: correct "lora_alpha" in adapter_config.json')
    if options.base or options.prompt:
        notes.add("warning", "--base and --prompt have no effect without --against")
