"""The `prepare-resume` verb: a checkpoint from which training continues on other hardware."""

from fsdp_convert.checkpoint.checkpoint import Choice
from fsdp_convert.commands.idle_options import report_idle_options
from fsdp_convert.commands.produce import produce
from fsdp_convert.commands.run import Run
from fsdp_convert.commands.steps import each_step, output_of, unless_up_to_date
from fsdp_convert.options import ResumeOptions, StrPath
from fsdp_convert.publish.destination import Destination
from fsdp_convert.reports import Report
from fsdp_convert.resume.check import check_resume
from fsdp_convert.resume.plan import plan_resume


def prepare_steps(path: StrPath, options: ResumeOptions, run: Run) -> list[Report]:
    def write(choice: Choice, output: str) -> Report:
        return _prepare(choice, output, options, run)

    return each_step(run.choices(path, options), lambda name: output_of(name, options, "resume"), write, options, run)


def _prepare(choice: Choice, output: str, options: ResumeOptions, run: Run) -> Report:
    def write(destination: Destination) -> Report:
        skeleton = run.skeleton(choice.checkpoint(), options, choice.notes, raw=options.raw, drops_frozen=True)
        report_idle_options(skeleton, options)
        plan = plan_resume(skeleton, options)
        return produce(plan, destination, lambda folder: [check_resume(folder, skeleton)], options, run)

    with choice.checkpoint():
        return unless_up_to_date([choice], output, options, write)
