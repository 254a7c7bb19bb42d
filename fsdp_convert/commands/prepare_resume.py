"""The `prepare-resume` verb: a checkpoint from which training continues on other hardware."""

from fsdp_convert.checkpoint.checkpoint import OpenedStep
from fsdp_convert.checks.levels import Verification
from fsdp_convert.options import ResumeOptions, StrPath
from fsdp_convert.pipeline import each_step, produce, skipped
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import open_destination
from fsdp_convert.publish.identity import identify
from fsdp_convert.reports import Check, Report
from fsdp_convert.resume.check import check_resume
from fsdp_convert.resume.plan import plan_resume
from fsdp_convert.run import Run, report_ignored_options
from fsdp_convert.storage.store import Place


def prepare_steps(path: StrPath, options: ResumeOptions, run: Run) -> list[Report]:
    return each_step(_prepare, path, "resume/{}", options, run)


def _prepare(opened: OpenedStep, output: str, options: ResumeOptions, run: Run) -> Report:
    with opened.checkpoint() as checkpoint:
        destination = open_destination(output, [checkpoint], options)
        identity = identify([checkpoint], options, run.bases)
        if destination.is_up_to_date(identity):
            return skipped(opened, destination)
        skeleton = run.skeleton(checkpoint, options, opened.notes, raw=options.raw, drops_frozen=True)
        report_ignored_options(skeleton, options)
        return produce(plan_resume(skeleton, options), identity, destination, _verify, options, run)


def _verify(plan: Plan, folder: Place, verification: Verification, options: ResumeOptions) -> list[Check]:
    return [check_resume(folder, plan.skeleton)]
