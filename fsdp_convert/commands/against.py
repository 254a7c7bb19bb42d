"""`verify --against`: a converted folder, from any tool, compared with its checkpoint."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fsdp_convert.checkpoint.adapters import adapter_config_in, adapter_names, read_adapter_config
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint, OpenedStep
from fsdp_convert.checks.levels import Verification
from fsdp_convert.checks.losses import Losses, find_dependents, find_losses
from fsdp_convert.checks.output import is_adapter
from fsdp_convert.errors import MissingOption, ModelError, VerificationError
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.publish.record import Record
from fsdp_convert.reports import Notes, VerifyReport
from fsdp_convert.run import Run, describe, ignored_option_notes, merged
from fsdp_convert.skeleton.average import average_skeletons
from fsdp_convert.skeleton.skeleton import Skeleton, build_skeleton, raw_skeleton
from fsdp_convert.storage.store import Place


def verify_against(
    folder: Place, against: StrPath, record: Record | None, options: VerifyOptions, run: Run
) -> VerifyReport:
    options = as_recorded(options, record) if record else options
    if record and record.sources:
        opened_steps = _averaged_steps(folder, against, record, options, run)
    else:
        number = record.source.get("step") if record and options.step is None else None
        if number is not None and any(step.number == number for step in run.steps(against, wants_run=False)):
            options = replace(options, step=number)
        opened_steps = [run.open_one_step(against, options)]
    report, _ = compare_output(folder, opened_steps, record, options, run)
    checkpoint = opened_steps[-1].checkpoint()
    kept = [folder, *map(run.place, options.paths().values()), *filter(None, [checkpoint.sidecars.run_folder])]
    broken = [f"{place}, which depends on it" for place in find_dependents([checkpoint.place], kept).values()]
    return replace(report, only_in_checkpoint=[*report.only_in_checkpoint, *broken])


def compare_output(
    folder: Place, opened_steps: list[OpenedStep], record: Record | None, options: VerifyOptions, run: Run
) -> tuple[VerifyReport, Losses]:
    """Compare every tensor and the logits, and work out what deleting the checkpoint would lose.

    `opened_steps` is one checkpoint, or for an average those of `record.sources`.
    """
    if record and record.kind == "resume":
        raise VerificationError(f"{folder} is for resuming, and is checked by its checksums alone. Drop --against.")
    weights = [source.get("weight", 1.0) for source in record.sources] if record and record.sources else [1.0]
    if len(weights) != len(opened_steps):
        raise VerificationError(f"{folder} is an average. Pass it alone, with its run folder as --against.")
    with ExitStack() as stack:
        for opened in opened_steps:
            stack.enter_context(opened.checkpoint())
        skeletons = [_skeleton(folder, opened, record, options, run) for opened in opened_steps]
        expected = average_skeletons(skeletons, weights)
        verification = Verification(expected, run.group, options)
        checks = [*verification.check_source(), *verification.check_output(folder, "full", options.prompt)]
        losses = find_losses(verification, folder)
    report = VerifyReport(
        output=str(folder),
        source=describe(expected.checkpoint),
        checks=checks,
        notes=expected.notes,
        fidelity=verification.fidelity,
        only_in_checkpoint=[*losses.usual, *losses.unaccounted],
    )
    return report, losses


def as_recorded(options: VerifyOptions, record: Record) -> VerifyOptions:
    """What the conversion was told need not be typed again."""
    names = ("select", "model_class", "adapter_name", "subfolder", "frozen_from_base")
    known: dict[str, Any] = {name: record.options[name] for name in names if name in record.options}
    if options.adapter_config is None and not (record.kind == "adapter" and "adapter_config" in record.options):
        known["lora_alpha"] = record.options.get("lora_alpha")
    if record.base and options.base is None:
        known |= {"base": record.base.get("id"), "base_revision": record.base.get("revision")}
    unset = {name for name, value in vars(options).items() if value is None or value is False}
    skipped = [*options.skip_check, *record.options.get("skip_check", ())]
    return replace(options, skip_check=skipped, **{name: value for name, value in known.items() if name in unset})


def _averaged_steps(
    folder: Place, against: StrPath, record: Record, options: VerifyOptions, run: Run
) -> list[OpenedStep]:
    """The checkpoints that an average records, from one run folder."""
    steps = {step.name: step for step in run.steps(against)}
    opened_steps = []
    for source in record.sources:
        if (step := steps.get(source.get("name", ""))) is None:
            raise VerificationError(
                f"{folder} is the average of {some((source.get('name') for source in record.sources), 12)}, and can "
                f"be compared only with a run folder that holds them all. {run.place(against)} does not hold "
                f"{source.get('name')}. Drop --against to check the output's checksums alone."
            )
        opened_steps.append(run.open(step.snapshot(), options))
    return opened_steps


def _skeleton(folder: Place, opened: OpenedStep, record: Record | None, options: VerifyOptions, run: Run) -> Skeleton:
    checkpoint = opened.checkpoint()
    if _is_raw(folder, record, checkpoint, options, opened.notes):
        skeleton = raw_skeleton(checkpoint, opened.notes)
    else:
        skeleton = _expected(folder, _trained(folder, checkpoint, options, opened.notes, run), options)
    if record and record.options.get("split_experts"):
        skeleton = skeleton.with_split_experts()
    for note in ignored_option_notes(skeleton, options):
        skeleton.notes.add("note", note.code, note.text)  # never a warning, since the option may come from the record
    return skeleton


def _is_raw(folder: Place, record: Record | None, checkpoint: Checkpoint, options: VerifyOptions, notes: Notes) -> bool:
    """Bare weights, as `accelerate merge-weights` leaves them, are a model only with --base and without LoRA."""
    if record:
        return record.kind == "raw"
    if is_adapter(folder) or (folder / "config.json").is_file():
        return False
    notes.add("note", "weights-only", f"{folder} has no config.json, so only its weights are checked")
    return options.base is None or bool(adapter_names(list(checkpoint.tensors)))


def _trained(folder: Place, checkpoint: Checkpoint, options: VerifyOptions, notes: Notes, run: Run) -> Skeleton:
    """The model in the checkpoint. The output is believed only about what nothing else tells."""
    base = _base(folder, checkpoint, options, notes, run)
    try:
        return build_skeleton(checkpoint, base, options, Notes(notes), drops_frozen=is_adapter(folder))
    except MissingOption:
        if not is_adapter(folder):
            raise
    notes.add(
        "assumption",
        "output-adapter-config-assumed",
        "the output's adapter_config.json is right; the shards cannot confirm its alpha",
    )
    return build_skeleton(checkpoint, base, replace(options, adapter_config=str(folder)), notes, drops_frozen=True)


def _base(folder: Place, checkpoint: Checkpoint, options: VerifyOptions, notes: Notes, run: Run) -> Base:
    try:
        return run.bases.find(checkpoint, options, notes)
    except ModelError:
        if options.base is not None:
            raise
        if (place := adapter_config_in(folder)) and (name := read_adapter_config(place).get("base_model_name_or_path")):
            return run.bases.open(name, None)
        if not (folder / "config.json").is_file():
            raise
    notes.add("assumption", "output-config-assumed", "the output's config.json is right; only --base can confirm it")
    return Base(folder, str(folder), is_own_config=True)


def _expected(folder: Place, trained: Skeleton, options: VerifyOptions) -> Skeleton:
    """What the output must hold: the trained model, merged unless the output is an adapter."""
    place = trained.checkpoint.place
    if is_adapter(folder):
        if not trained.adapter:
            raise VerificationError(f"{folder} is an adapter, but {place} holds a full model. Check both paths.")
        return trained
    expected = merged(trained, options.threads) if trained.adapter else trained
    if (folder / "config.json").is_file() and not expected.base.tensors:
        # With no base to list them, weights that the class does not load (MTP layers) are not unexpected keys.
        return replace(expected, base=Base(folder, str(folder)))
    return expected
