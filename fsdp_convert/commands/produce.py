"""`produce`, in which every verb that writes ends: from a plan to a verified, published output."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fsdp_convert.commands.run import Run, describe
from fsdp_convert.engine.devices import check_device
from fsdp_convert.engine.writer import write, write_and_read
from fsdp_convert.messages import counted
from fsdp_convert.options import ConvertOptions, OutputOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import Destination
from fsdp_convert.publish.provenance import identify, make_record
from fsdp_convert.publish.record import check_files, read_record
from fsdp_convert.publish.reuse import plan_key
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check, Report, enforce_strict
from fsdp_convert.storage.store import Place, Store
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.verification.checksums import report_checksums
from fsdp_convert.verification.levels import check_plan, verify_output

Verify = Callable[[Place], list[Check]]  # judges the written files


def produce_model(plan: Plan, destination: Destination, options: ConvertOptions, run: Run) -> Report:
    verify = partial(verify_output, plan, group=run.group, options=options)
    return produce(plan, destination, verify, options, run, is_one_pass=options.verify != "full" and not options.prompt)


def produce(
    plan: Plan, destination: Destination, verify: Verify, options: OutputOptions, run: Run, *, is_one_pass: bool = False
) -> Report:
    """Nothing appears at the destination unless every check has passed.

    A `verify` that reads the weights in one pass follows the writer, if one process writes to a file system.
    """
    skeleton, group = plan.skeleton, run.group
    has_checksums = all(source.has_checksums for source in skeleton.sources)
    check_device(options.device, group)
    destination.require_fit(plan)
    early = check_plan(plan)
    if options.strict:
        enforce_strict(skeleton.notes, [report_checksums(Counter(), has_checksums), *early])
    if options.dry_run:
        return replace(_finished(plan, destination, []), status="skipped" if destination.is_kept else "planned")
    if destination.is_kept:
        return _check_again(plan, destination, verify, options, run)
    sources = identify(skeleton.sources, options)
    with destination.stage(plan.file_sizes(), plan_key(plan, sources, options)) as stage:
        run.progress.stage("fetching the base")
        skeleton.base.fetch(plan.tensors())
        if is_one_pass and stage.local_files is None and group.control is None:
            run.progress.stage(f"writing and verifying {destination}")
            written, found = write_and_read(plan, stage, stage.folder, options.threads, run.progress.progress, verify)
        else:
            run.progress.stage(f"writing {destination}")
            written = write(plan, stage, group, options.threads, run.progress.progress)
            found = _judge(stage.folder, verify, run)
        checks = [report_checksums(written.chunks, has_checksums), *early, *found]
        if options.strict:
            enforce_strict(skeleton.notes, checks)
        run.progress.stage("publishing")
        destination.commit(stage, make_record(plan, sources, written.checksums, options, checks))
    if written.reused:
        destination.notes.add(
            "note", "shards-reused", f"{counted(len(written.reused), 'shard')} came from an interrupted run"
        )
    return _finished(plan, destination, checks)


def _judge(folder: Place, verify: Verify, run: Run) -> list[Check]:
    """Verify a folder, and leave none of its files open on any rank, since SMB would then refuse to rename it."""
    run.progress.stage("verifying")
    store = (run.group.store if folder.local else folder.store).snapshot()
    checks = verify(Place(store, folder.path))
    run.group.run(_close_files, store)
    return checks


def _close_files(group: Group, store: Store) -> None:
    store.close_files()


def _check_again(plan: Plan, destination: Destination, verify: Verify, options: OutputOptions, run: Run) -> Report:
    """Run the checks that are now asked for on an output that is otherwise up to date. It is not changed."""
    folder, checks = destination.place.snapshot(), _judge(destination.place, verify, run)
    if record := read_record(folder):
        checks.insert(0, Check("files", "passed", f"{counted(check_files(folder, record), 'file')} as written"))
    if options.strict:
        enforce_strict(plan.skeleton.notes, checks)
    return replace(_finished(plan, destination, checks), status="skipped")


def _finished(plan: Plan, destination: Destination, checks: list[Check]) -> Report:
    skeleton = plan.skeleton
    output = str(destination) if destination.place.local else "path/to/a/local/copy"  # no loader takes a bucket's URL
    paths = {"{output}": output, "{base}": skeleton.base.name}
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
        notes=[*skeleton.notes, *destination.notes],
        checks=checks,
        usage=[] if is_obvious else usage,
    )
