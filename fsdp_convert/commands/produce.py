"""`produce`, in which every verb that writes ends: from a plan to a verified, published output."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fsdp_convert.commands.run import Run, describe
from fsdp_convert.engine.devices import check_device
from fsdp_convert.engine.writer import write
from fsdp_convert.options import OutputOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import Destination
from fsdp_convert.publish.provenance import identify, make_record
from fsdp_convert.publish.staging import writing_to
from fsdp_convert.reports import Check, Report, enforce_strict
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.verification.checksums import report_checksums
from fsdp_convert.verification.levels import check_plan

Verify = Callable[[Place], list[Check]]  # judges the written files


def produce(plan: Plan, destination: Destination, verify: Verify, options: OutputOptions, run: Run) -> Report:
    """Nothing appears at the destination unless every check has passed."""
    skeleton = plan.skeleton
    has_checksums = all(source.has_checksums for source in skeleton.sources)
    check_device(options.device, run.group)
    destination.require_room(plan)
    check_plan(plan)
    if options.strict:
        enforce_strict(skeleton.notes, [report_checksums(Counter(), has_checksums)])
    if options.dry_run:
        return replace(_finished(plan, destination, []), status="planned")
    sources = [identify(source) for source in skeleton.sources]
    with destination.stage() as stage:
        run.progress.stage("fetching the base")
        skeleton.base.fetch(plan.tensors())
        run.progress.stage(f"writing {destination}")
        with writing_to(destination.path):
            written = write(plan, stage.folder, run.group, options.threads, run.progress.progress)
        run.progress.stage("verifying")
        checks = [
            report_checksums(written.chunks, has_checksums),
            *verify(Place(run.group.store, os.fspath(stage.folder))),
        ]
        if options.strict:
            enforce_strict(skeleton.notes, checks)
        run.progress.stage("syncing to disk")
        destination.commit(stage, make_record(plan, sources, written.checksums, options, checks))
    return _finished(plan, destination, checks)


def _finished(plan: Plan, destination: Destination, checks: list[Check]) -> Report:
    skeleton = plan.skeleton
    paths = {"{output}": str(destination), "{base}": skeleton.base.name}
    usage = [re.sub(r"\{output\}|\{base\}", lambda match: repr(paths[match[0]]), line) for line in plan.usage]
    is_obvious = plan.kind == "model" and len(usage) == 1 and skeleton.architecture.library == "transformers"
    return Report(
        status="written",
        output=str(destination),
        source=describe(skeleton.checkpoint),
        kind=plan.kind,
        model_class=skeleton.architecture.class_name or None,
        base=None if skeleton.base.is_own_config else skeleton.base.name,
        dtype=dtype_name(plan.dtype) if plan.dtype else None,
        rounded=plan.is_rounded,
        size=plan.size,
        files=plan.file_sizes(),
        unused={key: str(fate) for key, fate in plan.unused.items()},
        notes=list(skeleton.notes),
        checks=checks,
        usage=[] if is_obvious else usage,
    )
