"""Running a verb that writes over each of the chosen steps."""

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence

from fsdp_convert.checkpoint.checkpoint import Choice
from fsdp_convert.commands.run import Run, describe
from fsdp_convert.errors import ConversionError
from fsdp_convert.options import OutputOptions
from fsdp_convert.publish.destination import Destination, open_destination
from fsdp_convert.reports import Report


def output_of(name: str, options: OutputOptions, default_parent: str = "") -> str:
    """-o itself for one step. With several steps, or without -o, a folder called `name`."""
    given = None if options.output is None else os.fspath(options.output)
    if given is not None and not options.several_steps:
        return given
    return posixpath.join(given or default_parent, name)


def each_step(
    choices: Iterable[Choice],
    output: Callable[[str], str],
    write: Callable[[Choice, str], Report],
    options: OutputOptions,
    run: Run,
) -> list[Report]:
    """`output` gives the path for a step's name. With several steps, one that fails is reported and the rest go on."""
    reports = []
    run.progress.stage("reading the checkpoint")
    for choice in choices:
        try:
            report = write(choice, output(choice.name))
        except ConversionError as error:
            if not options.several_steps:
                raise
            report = Report(status="failed", output=output(choice.name), notes=list(choice.notes), error=str(error))
        reports.append(report)
        run.progress.finished(report)
    return reports


def unless_up_to_date(
    choices: Sequence[Choice], output: str, options: OutputOptions, write: Callable[[Destination], Report]
) -> Report:
    """Call `write`, unless --skip-existing finds there what these checkpoints would give."""
    checkpoints = [choice.checkpoint() for choice in choices]
    destination = open_destination(output, checkpoints, options)
    if options.skip_existing and destination.is_up_to_date(checkpoints):
        notes = [*choices[-1].notes, *destination.notes]
        return Report(status="skipped", output=str(destination), source=describe(checkpoints[-1]), notes=notes)
    destination.require_replaceable()
    return write(destination)
