"""The `verify` verb: any converted folder against its own checksums, and against a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdp_convert.errors import VerificationError
from fsdp_convert.findings import Check, Notes, enforce_strict
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.publish.record import RECORD, Record, alpha_is_guessed, check_files, read_record
from fsdp_convert.reports import VerifyReport
from fsdp_convert.wording import counted, some


def audit(output: StrPath, options: VerifyOptions) -> VerifyReport:
    folder, notes = Path(output).expanduser(), Notes()
    if not folder.is_dir():
        raise VerificationError(f"{folder} is not a folder. Pass the folder that the conversion wrote.")
    record, checks = read_record(folder), []
    if record is None and options.against is None:
        raise VerificationError(f"{folder} has no {RECORD}, and so no checksums. Pass --against with its checkpoint.")
    report = VerifyReport(output=str(folder), notes=notes)
    if options.against is not None:  # first, because it names tensors where a checksum can only name a file
        report = _against(folder, record, options, report)
    if record:
        checks.append(Check("files", "passed", f"{counted(check_files(folder, record), 'file')} as written"))
        if alpha_is_guessed(folder, record) and options.against is None:
            notes.add("warning", 'the adapter\'s lora_alpha was guessed: correct "lora_alpha" in adapter_config.json')
    report = replace(report, checks=checks + report.checks, notes=list(notes))
    if options.strict:
        enforce_strict(report.notes, report.checks)
    return report


def _as_converted(folder: Path, record: Record | None, options: VerifyOptions, has_base: bool) -> VerifyOptions:
    """Fill in what the folder tells of how it was made."""
    known: dict[str, Any] = {}
    if record:
        known = {name: record.options.get(name) for name in ("select", "model_class", "adapter_name", "lora_alpha")}
        if record.base and record.base.get("id") and options.base is None:
            known |= {"base": record.base["id"], "base_revision": record.base.get("revision")}
    if not has_base and "base" not in known and (folder / "config.json").is_file():
        known["base"] = folder
    return replace(options, **{name: value for name, value in known.items() if getattr(options, name) is None})


def _against(folder: Path, record: Record | None, options: VerifyOptions, report: VerifyReport) -> VerifyReport:
    from fsdp_convert.checkpoint.adapters import adapter_names
    from fsdp_convert.job import Job, describe
    from fsdp_convert.plan.raw import raw_tensors
    from fsdp_convert.tensors.group import Group
    from fsdp_convert.tensors.remote import open_place
    from fsdp_convert.verification.levels import Verification, verify_raw
    from fsdp_convert.verification.output import is_adapter

    assert options.against is not None and isinstance(report.notes, Notes)
    if record and record.kind == "resume":
        raise VerificationError(f"{folder} is for resuming, and is checked by its checksums alone. Drop --against.")
    job = Job(options.against, _as_converted(folder, record, options, has_base=True), Group())
    if record and options.step is None and record.source.get("step") in job.step_numbers():
        job.options = replace(job.options, step=record.source["step"])
    checkpoint, found = job.only_checkpoint()
    notes, place = report.notes, open_place(str(folder), job.group.store)
    notes += found
    if (record and record.kind == "raw") or not (
        is_adapter(place) or (folder / "config.json").is_file() or options.base
    ):
        tensors, unused = raw_tensors(checkpoint)
        checks, is_rounded = verify_raw(place, tensors, checkpoint)
    else:
        has_adapter = bool(adapter_names(list(checkpoint.tensors)))
        job.options = _as_converted(
            folder, record, options, has_base=has_adapter or bool(checkpoint.records.base_name())
        )
        if is_adapter(place) and not (
            job.options.adapter_config or job.options.lora_alpha or checkpoint.records.adapter_config(None)
        ):
            job.options = replace(job.options, adapter_config=folder)
            notes.add(
                "assumption", "the output's own adapter_config.json is right; the shards cannot confirm its alpha"
            )
        if job.options.base == folder:
            job.bases.open(folder, None).is_own_config = True  # it lends its config, and must not be measured against
        trained = job.skeleton(checkpoint, notes)
        if is_adapter(place) and not trained.adapter:
            raise VerificationError(
                f"{folder} is an adapter, but {checkpoint.place} holds a full model. Check both paths."
            )
        expected = job.merged(trained, notes) if trained.adapter and not is_adapter(place) else trained
        verification = Verification(checkpoint, trained, expected, job.group, options.device, notes)
        checks, is_rounded = verification.run(place, "full", options.prompt), verification.is_rounded
        unused = expected.unused | verification.check_extras(place)
    source = describe(checkpoint)
    losses = ["the optimizer's state, which resuming needs"] if checkpoint.optimizer else []
    losses += [f"the weights' {source.dtype} precision"] if is_rounded else []
    losses += [f"model {some(checkpoint.other_models)}"] if checkpoint.other_models else []
    minor = ("optimizer state", "a buffer", "a frozen weight, as")
    losses += sorted({reason.removeprefix("part of ") for reason in unused.values() if not reason.startswith(minor)})
    return replace(report, source=source, checks=checks, only_in_checkpoint=losses)
