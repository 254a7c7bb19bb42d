"""The `convert` verb: a checkpoint as a model or an adapter."""

from dataclasses import replace

from fsdp_convert.checkpoint.checkpoint import Checkpoint, Choice
from fsdp_convert.commands.idle_options import report_idle_options
from fsdp_convert.commands.merge import merged
from fsdp_convert.commands.produce import produce_model
from fsdp_convert.commands.run import Run
from fsdp_convert.commands.steps import each_step, output_of, unless_up_to_date
from fsdp_convert.errors import ConversionError, ModelError
from fsdp_convert.options import ConvertOptions, StrPath
from fsdp_convert.plan.model import make_plan
from fsdp_convert.publish.destination import Destination
from fsdp_convert.reports import Notes, Report
from fsdp_convert.skeleton.skeleton import Skeleton


def convert_steps(path: StrPath, options: ConvertOptions, run: Run) -> list[Report]:
    check_push(options)

    def write(choice: Choice, output: str) -> Report:
        return pushed(convert(choice, output, options, run), options, run)

    return each_step(run.choices(path, options), lambda name: output_of(f"hf-{name}", options), write, options, run)


def convert(choice: Choice, output: str, options: ConvertOptions, run: Run) -> Report:
    def write(destination: Destination) -> Report:
        skeleton = wanted_skeleton(choice.checkpoint(), options, choice.notes, run)
        return produce_model(make_plan(skeleton, options), destination, options, run)

    with choice.checkpoint():
        return unless_up_to_date([choice], output, options, write)


def wanted_skeleton(checkpoint: Checkpoint, options: ConvertOptions, notes: Notes, run: Run) -> Skeleton:
    """The model in the form that the options ask for: raw, whole, as an adapter, or merged."""
    skeleton = run.skeleton(checkpoint, options, notes, raw=options.raw, drops_frozen=not options.merge)
    if options.peft and not skeleton.adapter:
        raise ModelError(f"--peft needs an adapter, and {checkpoint.place} holds a full model. Drop the flag.")
    if skeleton.adapter and options.push_to_hub:
        skeleton.adapter.require_known_alpha("a guessed one is not published")
    skeleton = merged(skeleton, options.threads) if options.merge else skeleton
    report_idle_options(skeleton, options)
    return skeleton


def check_push(options: ConvertOptions) -> None:
    """Find out before any work that the repo cannot be written to."""
    if options.push_to_hub:
        from fsdp_convert.publish.hub.push import check_access

        check_access(options.push_to_hub, private=options.private)


def pushed(report: Report, options: ConvertOptions, run: Run) -> Report:
    """Push the output if the options ask for that. Each of several steps goes to its own branch."""
    if not options.push_to_hub or options.dry_run or report.source is None:
        return report
    from fsdp_convert.publish.hub.push import push_folder

    own = f"step-{report.source.step}" if report.source.step is not None else report.source.name
    if run.branches.setdefault(own, report.source.name) != report.source.name:  # each epoch counts its own steps
        own = report.source.name
    branch = "-".join(filter(None, (options.branch, own))) if options.several_steps else options.branch
    run.progress.stage(f"pushing to {options.push_to_hub}")
    try:
        url = push_folder(report.output, options.push_to_hub, private=options.private, branch=branch)
    except ConversionError as error:
        if not options.several_steps:
            raise
        return replace(report, status="failed", error=str(error))
    return replace(report, url=url)
