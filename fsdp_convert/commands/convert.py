"""From checkpoints to published folders: the stages, in order."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fsdp_convert.checkpoint.checkpoint import Checkpoint, Choice
from fsdp_convert.commands.run import Job, describe
from fsdp_convert.errors import ConversionError, ModelError, OutputError
from fsdp_convert.options import ConvertOptions, ResumeOptions, StrPath
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.protection import (
    check_replaceable,
    check_space,
    contents,
    protect_checkpoint,
    protect_inputs,
)
from fsdp_convert.publish.provenance import identify, make_record, why_out_of_date
from fsdp_convert.publish.staging import recover, staged, writing_to
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check, Notes, Report, enforce_strict
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.dtypes import HALVES, dtype_name
from fsdp_convert.verification.checksums import report_checksums

if TYPE_CHECKING:
    from fsdp_convert.engine.writer import Written
    from fsdp_convert.skeleton.skeleton import Skeleton

Options = ConvertOptions | ResumeOptions


class Watcher(Protocol):
    """Told of progress as it happens. The command line shows it."""

    def stage(self, text: str) -> None: ...

    def progress(self, done: int, total: int) -> None: ...

    def finished(self, report: Report) -> None: ...


class Unwatched:
    def stage(self, text: str) -> None: ...

    def progress(self, done: int, total: int) -> None: ...

    def finished(self, report: Report) -> None: ...


@dataclass(frozen=True)
class Planned:
    plan: Plan
    trained: "Skeleton | None" = None  # as the checkpoint holds it
    written: "Skeleton | None" = None  # the same, or with the adapter merged


class Pipeline:
    def __init__(self, path: StrPath, options: Options, group: Group, watcher: Watcher) -> None:
        self.job, self.options, self.group, self.watcher = Job(path, options, group), options, group, watcher

    def run(self) -> list[Report]:
        """With several steps, one that fails is reported and the rest go on."""
        options, reports = self.options, []
        if isinstance(options, ConvertOptions) and options.push_to_hub:
            from fsdp_convert.publish.hub.push import check_access

            check_access(options.push_to_hub, private=options.private)
        self.watcher.stage("reading the checkpoint")
        for choice in self.job.choices():
            try:
                report = self._step(choice)
            except ConversionError as error:
                if not options.several_steps:
                    raise
                output = str(self._output(choice.name))
                report = Report(status="failed", output=output, notes=list(choice.notes), error=str(error))
            reports.append(report)
            self.watcher.finished(report)
        return reports

    def _output(self, name: str) -> Path:
        given, is_resume = self.options.output, isinstance(self.options, ResumeOptions)
        if given is not None and not self.options.several_steps:
            return Path(given).expanduser()
        parent = Path(given if given is not None else "resume" if is_resume else "").expanduser()
        return parent / (name if is_resume else f"hf-{name}")

    def _step(self, choice: Choice) -> Report:
        if isinstance(checkpoint := choice.outcome, ConversionError):
            raise checkpoint
        output, notes, options = self._output(choice.name), choice.notes, self.options
        named = (("the base", options.base), ("the tokenizer", options.tokenizer))
        protect_checkpoint(output, checkpoint.place.local)
        protect_inputs(output, [(what, Path(path).expanduser()) for what, path in named if path is not None])
        report = Report(status="skipped", output=str(output), source=describe(checkpoint), notes=notes)
        if options.skip_existing and self._can_skip(checkpoint, output):
            return self._push(report, checkpoint)
        with checkpoint:
            planned, checks = self._convert(checkpoint, output, notes)
        plan, skeleton = planned.plan, planned.written
        report = replace(
            report,
            status="planned" if options.dry_run else "written",
            kind=plan.kind,
            model_class=skeleton.blueprint.class_name if skeleton else None,
            base=skeleton.base.name if skeleton and not skeleton.base.is_own_config else None,
            dtype=dtype_name(plan.dtype) if plan.dtype else None,
            rounded=plan.is_rounded,
            size=plan.size,
            files=plan.file_sizes(),
            unused=plan.unused,
            notes=list(notes),
            checks=checks,
            usage=[line.replace("{output}", repr(str(output))) for line in plan.usage],
        )
        return self._push(report, checkpoint)

    def _can_skip(self, checkpoint: Checkpoint, output: Path) -> bool:
        if not self.options.dry_run:
            recover(output)
        if not contents(output):
            return False
        reason = why_out_of_date(output, checkpoint, self.options)
        if reason and not self.options.overwrite:
            raise OutputError(
                f"{output} exists, but --skip-existing does not keep it: {reason}. "
                "Add --overwrite to replace it, or choose another -o."
            )
        return reason is None

    def _convert(self, checkpoint: Checkpoint, output: Path, notes: Notes) -> tuple[Planned, list[Check]]:
        options = self.options
        if options.dry_run:
            check_replaceable(output, options.overwrite)
            return self._plan(checkpoint, output, notes), []
        with staged(output) as stage:
            check_replaceable(output, options.overwrite)
            planned, source = self._plan(checkpoint, output, notes), identify(checkpoint)
            written = self._write(planned, stage.folder, output)
            self.watcher.stage("verifying")
            checks = [report_checksums(written.chunks, checkpoint.has_checksums)]
            checks += self._verify(checkpoint, planned, Place(self.group.store, os.fspath(stage.folder)), notes)
            if options.strict:
                enforce_strict(notes, checks)
            plan, skeleton = planned.plan, planned.written
            record = make_record(checkpoint, source, plan, skeleton, written.checksums, options, notes, checks)
            self.watcher.stage("syncing to disk")
            check_replaceable(output, options.overwrite)  # again, since hours may have passed
            stage.publish(record)
        return planned, checks

    def _write(self, planned: Planned, folder: Path, output: Path) -> "Written":
        from fsdp_convert.engine.writer import write

        if planned.written:
            self.watcher.stage("fetching the base")
            planned.written.base.fetch(planned.plan.tensors())
        self.watcher.stage(f"writing {output}")
        with writing_to(output):
            return write(planned.plan, folder, self.group, self.options.threads, self.watcher.progress)

    def _plan(self, checkpoint: Checkpoint, output: Path, notes: Notes) -> Planned:
        options = self.options
        if isinstance(options, ConvertOptions) and options.raw:
            from fsdp_convert.plan.raw import plan_raw

            planned = Planned(plan_raw(checkpoint, options, notes))
        else:
            self.watcher.stage("rebuilding the model")
            skeleton = self.job.skeleton(checkpoint, notes)
            protect_inputs(output, [("the base", skeleton.base.folder.local)])
            planned = self._plan_model(checkpoint, skeleton, notes)
        if options.strict:
            enforce_strict(notes, [report_checksums(Counter(), checkpoint.has_checksums)])
        check_space(output, planned.plan.size)
        return planned

    def _plan_model(self, checkpoint: Checkpoint, skeleton: "Skeleton", notes: Notes) -> Planned:
        from fsdp_convert.engine.devices import check_device
        from fsdp_convert.plan.model import plan_adapter, plan_model
        from fsdp_convert.verification.tensors import warn_of_dead_adapter

        options, adapter = self.options, skeleton.adapter
        check_device(options.device, self.group)
        if adapter:
            warn_of_dead_adapter(adapter.tensors, notes)
        elif options.lora_alpha or options.adapter_config or options.adapter_name:
            notes.add("warning", "the checkpoint holds no adapter, so the options about one have no effect")
        if isinstance(options, ResumeOptions):
            from fsdp_convert.resume.plan import plan_resume

            return Planned(plan_resume(checkpoint, skeleton, options, notes), skeleton, skeleton)
        if options.peft and not adapter:
            raise ModelError(f"--peft needs an adapter, and {checkpoint.place} holds a full model. Drop the flag.")
        if adapter and adapter.guessed_alpha is not None and options.push_to_hub:
            from fsdp_convert.skeleton.lora.adapter import unknown_alpha

            raise unknown_alpha("a guessed one is not published")
        written = self.job.merged(skeleton, notes) if options.merge else skeleton
        plan = (plan_adapter if written.adapter else plan_model)(checkpoint, written, options, notes)
        if options.merge and plan.dtype in HALVES and not plan.is_rounded:
            notes.add("note", "the merge is rounded to 16 bits (--dtype float32 is exact)")
        return Planned(plan, skeleton, written)

    def _verify(self, checkpoint: Checkpoint, planned: Planned, folder: Place, notes: Notes) -> list[Check]:
        options = self.options
        if isinstance(options, ResumeOptions):
            from fsdp_convert.resume.check import check_resume

            assert planned.written is not None
            return [check_resume(folder, planned.written)]
        if options.raw and options.verify in (None, "tensors"):
            return []
        from fsdp_convert.engine.files import DirectStore, is_on_local_disk
        from fsdp_convert.plan.raw import raw_tensors
        from fsdp_convert.verification.levels import Verification, verify_raw

        if planned.trained is None or planned.written is None:
            compared = verify_raw(folder, raw_tensors(checkpoint)[0], checkpoint)[0] if options.verify == "full" else []
            return compared or [Check("forward", "not run", "--raw builds no model")]
        level = options.verify or ("tensors" if planned.written.adapter and not options.prompt else "forward")
        verification = Verification(checkpoint, planned.trained, planned.written, self.group, options.device, notes)
        if level == "forward" and not options.prompt and is_on_local_disk(Path(folder.path)):
            folder = Place(DirectStore(), folder.path)
        return verification.run(folder, level, options.prompt)

    def _push(self, report: Report, checkpoint: Checkpoint) -> Report:
        options = self.options
        if isinstance(options, ResumeOptions) or not options.push_to_hub or options.dry_run:
            return report
        from fsdp_convert.publish.hub.push import push_folder

        own = f"step-{checkpoint.step}" if checkpoint.step is not None else checkpoint.name
        branch = "-".join(filter(None, (options.branch, own))) if options.several_steps else options.branch
        self.watcher.stage(f"pushing to {options.push_to_hub}")
        return replace(
            report, url=push_folder(Path(report.output), options.push_to_hub, private=options.private, branch=branch)
        )
