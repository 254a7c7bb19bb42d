"""The `convert` verb: each chosen step goes through the pipeline, and then to the Hub."""

from dataclasses import replace
from pathlib import Path

from fsdp_convert.checkpoint.adapters import lora_part
from fsdp_convert.checkpoint.checkpoint import Checkpoint, OpenedStep
from fsdp_convert.errors import ConversionError
from fsdp_convert.options import ConvertOptions, StrPath
from fsdp_convert.reports import Report
from fsdp_convert.run import Run, each_step
from fsdp_convert.storage.remote import is_url
from fsdp_convert.tensors.lazy import Lazy


def convert_steps(path: StrPath, options: ConvertOptions, run: Run) -> list[Report]:
    check_push(options)
    return each_step(convert_and_push, path, "hf-{}", options, run)


def convert_and_push(opened: OpenedStep, output: str, options: ConvertOptions, run: Run) -> Report:
    run.read_ahead.start(_tensors_to_read(opened.checkpoint(), output, options))
    try:
        from fsdp_convert.pipeline import convert  # the first to import torch, so the disk works meanwhile

        return pushed(convert(opened, output, options, run), options, run)
    finally:
        run.read_ahead.stop()


def _tensors_to_read(checkpoint: Checkpoint, output: str, options: ConvertOptions) -> list[Lazy]:
    """What the writer is sure to read, as far as that is known without a model, in the order of the state dict."""
    if options.dry_run or (options.skip_existing and (is_url(output) or Path(output).exists())):
        return []
    adapter = [tensor for name, tensor in checkpoint.tensors.items() if lora_part(name)]
    return adapter if adapter and not options.merge else list(checkpoint.tensors.values())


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
