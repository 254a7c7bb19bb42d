"""From a checkpoint to a verified, published output. Every command that writes calls `produce`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from fsdp_convert.checkpoint.checkpoint import Checkpoint, OpenedStep
from fsdp_convert.checks.levels import Verification, report_checksums, verify_output
from fsdp_convert.engine.devices import check_device
from fsdp_convert.engine.writer import reading_back, write
from fsdp_convert.errors import ModelError, OutputError
from fsdp_convert.messages import counted
from fsdp_convert.options import ConvertOptions, OutputOptions
from fsdp_convert.plan.model import make_plan
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import Destination, make_record, open_destination
from fsdp_convert.publish.identity import Identity, identify
from fsdp_convert.publish.record import check_files, filled_in, read_record
from fsdp_convert.reports import Check, Notes, Report, enforce_strict
from fsdp_convert.run import Run, describe, merged, report_ignored_options
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.dtypes import dtype_name

Options = TypeVar("Options", bound=OutputOptions)
Verify = Callable[[Plan, Place, Verification, Options], list[Check]]  # judges the files that were written


def convert(opened: OpenedStep, output: str, options: ConvertOptions, run: Run) -> Report:
    with opened.checkpoint() as checkpoint:
        destination = open_destination(output, [checkpoint], options)
        identity = identify([checkpoint], options, run.bases)
        if destination.is_up_to_date(identity):
            return skipped(opened, destination)
        skeleton = wanted_skeleton(checkpoint, options, opened.notes, run)
        return produce(plan_for(destination, skeleton, options), identity, destination, verify_output, options, run)


def plan_for(destination: Destination, skeleton: Skeleton, options: ConvertOptions) -> Plan:
    """An existing merge whose record names no rounding was rounded to nearest, and --skip-existing may keep it."""
    plan, record = make_plan(skeleton, options), destination.existing
    may_keep = record is not None and record.rounding is None and options.rounding == "auto" and not options.overwrite
    if not may_keep or plan.rounding != "stochastic":
        return plan
    destination.notes.add(
        "note",
        "kept-nearest",
        "the existing merge was rounded to nearest, which loses part of a small update. --overwrite replaces it",
    )
    return make_plan(skeleton, replace(options, rounding="nearest"))


def skipped(opened: OpenedStep, destination: Destination) -> Report:
    with suppress(OutputError):  # a run that was killed just after it published leaves the old output in its stage
        destination.recover()
    return Report(
        status="skipped", output=str(destination), source=describe(opened.checkpoint()), notes=list(opened.notes)
    )


def wanted_skeleton(checkpoint: Checkpoint, options: ConvertOptions, notes: Notes, run: Run) -> Skeleton:
    """The model in the form that the options ask for: raw, whole, as an adapter, or merged."""
    skeleton = run.skeleton(checkpoint, options, notes, raw=options.raw, drops_frozen=not options.merge)
    if options.peft and not skeleton.adapter:
        raise ModelError(f"--peft needs an adapter, and {checkpoint.place} holds a full model. Drop the flag.")
    skeleton = merged(skeleton, options.threads) if options.merge else skeleton
    report_ignored_options(skeleton, options)
    return skeleton.with_split_experts() if options.split_experts else skeleton


def produce(
    plan: Plan, identity: Identity, destination: Destination, verify: Verify[Options], options: Options, run: Run
) -> Report:
    """Write, verify and publish. Nothing appears at the destination unless every check has passed."""
    skeleton, group = plan.skeleton, run.group
    check_device(options.device, group)
    destination.protect_base(plan)
    verification = Verification(skeleton, group, options)
    early = verification.check_source()
    if options.strict:
        enforce_strict(skeleton.notes, early)
    destination.recover()
    destination.look()
    if destination.existing:
        run.progress.stage(f"comparing with {destination}")
        if destination.holds(plan, identity):
            return _keep(plan, destination, verify, verification, options, run)
    if isinstance(options, ConvertOptions) and options.push_to_hub:
        from fsdp_convert.publish.hub.push import warn_of_quota

        warn_of_quota(options.push_to_hub, plan.size, private=options.private)
    if options.dry_run:
        destination.require_room(plan)
        return replace(_report(plan, destination, []), status="planned")

    with destination.stage(plan.file_sizes(), identity.digest) as stage:
        run.progress.stage("fetching the base")
        skeleton.base.fetch(plan.tensors())
        run.read_ahead.stop()  # the writer has its own, in the order of the plan
        writing = write(plan, stage, group, options.threads, run.progress, read_once=options.verifies_in_one_pass)
        with writing as (folder, written):
            found = verify(plan, folder, verification, options)
        checks = [report_checksums(skeleton, written.chunks["checksummed"]), *early, *found]
        if options.strict:
            enforce_strict(skeleton.notes, checks)
        run.progress.stage("publishing")
        destination.commit(stage, make_record(plan, identity, written.checksums, options, checks))
    if written.reused:
        shards = counted(len(written.reused), "shard")
        destination.notes.add("note", "shards-reused", f"{shards} came from an interrupted run")
    return replace(_report(plan, destination, checks), fidelity=verification.fidelity)


def _keep(
    plan: Plan,
    destination: Destination,
    verify: Verify[Options],
    verification: Verification,
    options: Options,
    run: Run,
) -> Report:
    """The existing output is right, and is not changed. It gets the checks that are now asked for, if it lacks some."""
    checks = []
    if destination.needs_checks() and not options.dry_run:
        with reading_back(destination.place, run.group, run.progress) as folder:
            checks = verify(plan, folder, verification, options)
            if record := read_record(folder):
                checks.insert(0, check_files(folder, record))
    if options.strict:
        enforce_strict(plan.skeleton.notes, checks)
    return replace(_report(plan, destination, checks), status="skipped", fidelity=verification.fidelity)


def _report(plan: Plan, destination: Destination, checks: list[Check]) -> Report:
    skeleton = plan.skeleton
    output = str(destination) if destination.place.local else "path/to/a/local/copy"  # no loader takes a bucket's URL
    usage = filled_in(plan.usage, repr(output), [repr(base.name) for base in skeleton.base.chain])
    is_plain_model = plan.kind == "model" and skeleton.architecture.reads_text and not skeleton.architecture.chain
    is_obvious = is_plain_model and len(usage) == 1  # everyone knows `from_pretrained`
    return Report(
        status="written",
        output=str(destination),
        source=describe(skeleton.checkpoint),
        kind=plan.kind,
        model_class=skeleton.architecture.class_name or None,
        base=None if skeleton.base.is_own_config else skeleton.base.name,
        dtype=dtype_name(plan.dtype) if plan.dtype else None,
        quantization=plan.quantization,
        rounded=plan.rounding is not None,
        rounding=plan.rounding,
        size=plan.size,
        files=plan.file_sizes(),
        unused={key: str(skip) for key, skip in plan.unused.items()},
        notes=[*skeleton.notes, *destination.notes],
        checks=checks,
        usage=[] if is_obvious else usage,
    )
