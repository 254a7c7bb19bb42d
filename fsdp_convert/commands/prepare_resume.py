"""The `prepare-resume` verb: a checkpoint from which training continues on other hardware."""

import posixpath
from dataclasses import replace
from functools import partial
from pathlib import Path

from fsdp_convert.checkpoint.checkpoint import OpenedStep
from fsdp_convert.checkpoint.file_names import MANIFEST
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.checkpoint.trainers import VERL
from fsdp_convert.checks.levels import Verification
from fsdp_convert.messages import some
from fsdp_convert.options import ResumeOptions, StrPath
from fsdp_convert.pipeline import produce, skipped
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.destination import open_destination
from fsdp_convert.publish.folder import writing_to
from fsdp_convert.publish.identity import identify
from fsdp_convert.reports import Check, Report
from fsdp_convert.resume.check import check_resume
from fsdp_convert.resume.plan import plan_resume
from fsdp_convert.resume.verl import STEP_NAME, role
from fsdp_convert.run import Run, each_step, report_ignored_options
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place


def prepare_steps(path: StrPath, options: ResumeOptions, run: Run) -> list[Report]:
    return each_step(_prepare, path, "resume/{}", options, run)


def _prepare(opened: OpenedStep, output: str, options: ResumeOptions, run: Run) -> Report:
    with opened.checkpoint() as checkpoint:
        is_verl, step_name = options.target == "verl", f"global_step_{checkpoint.step or 0}"
        if is_verl and (options.output is None or options.several_steps):
            output = posixpath.join(posixpath.dirname(output), step_name)
        destination = open_destination(output, [checkpoint], options)
        if is_verl and destination.place.name != step_name:
            text = f"verl reads the step from the folder's name, so rename {destination} to {step_name}"
            destination.notes.add("warning", "verl-step-name", text)
        identity = identify([checkpoint], options, run.bases)
        if destination.is_up_to_date(identity):
            return skipped(opened, destination)
        skeleton = run.skeleton(checkpoint, options, opened.notes, raw=options.raw, drops_frozen=True)
        report_ignored_options(skeleton, options)
        plan, skeletons = _plan_step(skeleton, options, run)
        report = produce(plan, identity, destination, partial(_verify, skeletons), options, run)
    if is_verl and report.status == "written" and (local := destination.place.local):
        _update_tracker(local.parent)
    return report


def _plan_step(skeleton: Skeleton, options: ResumeOptions, run: Run) -> tuple[Plan, list[Skeleton]]:
    """The plan, and the models in it. verl's PPO needs its critic too, which has no base and so keeps its own names."""
    checkpoint, notes = skeleton.checkpoint, skeleton.notes
    plan, skeletons, others = plan_resume(skeleton, options), [skeleton], list(checkpoint.other_models)
    if options.target == "verl" and checkpoint.trainer is VERL and options.select is None and "critic" in others:
        others.remove("critic")
        critic = run.open(Step(checkpoint.place, "critic"), options).checkpoint()
        skeletons.append(run.skeleton(critic, options, notes, raw=True))
        own = plan_resume(skeletons[-1], options)
        plan = replace(
            plan, tensor_files=plan.tensor_files + own.tensor_files, side_files=own.side_files | plan.side_files
        )
    if others:
        notes.add("warning", "one-model-resumed", f"{some(others)}: not carried over; --select prepares another model")
    return plan, skeletons


def _verify(
    skeletons: list[Skeleton], plan: Plan, folder: Place, verification: Verification, options: ResumeOptions
) -> list[Check]:
    roles = [role(skeleton.checkpoint) if options.target == "verl" else "" for skeleton in skeletons]
    return [check_resume(folder / name if name else folder, skeleton) for name, skeleton in zip(roles, skeletons)]


def _update_tracker(run: Path) -> None:
    """Name the last step for verl's `resume_mode=auto`, in a folder that holds nothing but prepared steps."""
    entries = [entry for entry in run.iterdir() if entry.name != VERL.tracker and not entry.name.startswith(".")]
    steps = [
        int(step[1]) for entry in entries if (step := STEP_NAME.fullmatch(entry.name)) and (entry / MANIFEST).exists()
    ]
    if steps and len(steps) == len(entries):
        with writing_to(run):
            (run / VERL.tracker).write_text(str(max(steps)))
