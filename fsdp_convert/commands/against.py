"""`verify --against`: a converted folder, from any tool, compared with its checkpoint."""

from dataclasses import replace
from typing import Any

from fsdp_convert.checkpoint.adapter_files import adapter_config_in, read_adapter_config
from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.commands.merge import merged
from fsdp_convert.commands.run import Run, describe
from fsdp_convert.errors import ModelError, VerificationError
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath, VerifyOptions
from fsdp_convert.plan.plan import unused_tensors
from fsdp_convert.publish.record import Record
from fsdp_convert.reports import Notes, VerifyReport
from fsdp_convert.skeleton.raw import raw_skeleton
from fsdp_convert.skeleton.skeleton import Skeleton, build_skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.verification.levels import Verification
from fsdp_convert.verification.output import is_adapter


def verify_against(
    folder: Place, against: StrPath, record: Record | None, options: VerifyOptions, run: Run
) -> VerifyReport:
    """Compare every tensor and the logits, and work out what deleting the checkpoint would lose."""
    if record and record.kind == "resume":
        raise VerificationError(f"{folder} is for resuming, and is checked by its checksums alone. Drop --against.")
    if record:
        options = _as_recorded(options, record, run.step_numbers(against, options))
    choice = run.only_choice(against, options)
    with choice.checkpoint() as checkpoint:
        if _is_raw(folder, record, checkpoint, options, choice.notes):
            expected = raw_skeleton(checkpoint, choice.notes)
        else:
            expected = _expected(folder, _trained(folder, checkpoint, options, choice.notes, run), options)
        verification = Verification(expected, run.group, options.device)
        checks = verification.run(folder, "full", options.prompt)
        losses = _losses(expected, verification)
    return VerifyReport(
        output=str(folder), source=describe(checkpoint), checks=checks, notes=choice.notes, only_in_checkpoint=losses
    )


def _as_recorded(options: VerifyOptions, record: Record, steps: list[int]) -> VerifyOptions:
    """What the conversion was told need not be typed again."""
    names = ("select", "model_class", "adapter_name", "subfolder", "frozen_from_base")
    known: dict[str, Any] = {name: record.options[name] for name in names if name in record.options}
    if record.kind != "adapter" and options.adapter_config is None:  # an adapter's own config says more
        known["lora_alpha"] = record.options.get("lora_alpha")
    if record.base and options.base is None:
        known |= {"base": record.base.get("id"), "base_revision": record.base.get("revision")}
    if record.source.get("step") in steps:
        known["step"] = record.source["step"]
    unset = {name for name, value in vars(options).items() if value is None or value is False}
    return replace(options, **{name: value for name, value in known.items() if name in unset})


def _is_raw(folder: Place, record: Record | None, checkpoint: Checkpoint, options: VerifyOptions, notes: Notes) -> bool:
    """Bare weights, as `accelerate merge-weights` leaves them, are a model only with --base and without LoRA."""
    if record:
        return record.kind == "raw"
    if is_adapter(folder) or (folder / "config.json").is_file():
        return False
    notes.add("note", f"{folder} has no config.json, so only its weights are checked")
    return options.base is None or bool(adapter_names(list(checkpoint.tensors)))


def _trained(folder: Place, checkpoint: Checkpoint, options: VerifyOptions, notes: Notes, run: Run) -> Skeleton:
    """The model in the checkpoint. The output is believed only about what nothing else tells."""
    is_told = options.adapter_config or options.lora_alpha or checkpoint.records.adapter_config(options.adapter_name)
    if is_adapter(folder) and not is_told:
        options = replace(options, adapter_config=str(folder))
        notes.add("assumption", "the output's adapter_config.json is right; the shards cannot confirm its alpha")
    base = _base(folder, checkpoint, options, notes, run)
    return build_skeleton(checkpoint, base, options, notes, drops_frozen=is_adapter(folder))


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
    notes.add("assumption", "the output's config.json is right; only --base can confirm it")
    return Base(folder, str(folder), is_own_config=True)


def _expected(folder: Place, trained: Skeleton, options: VerifyOptions) -> Skeleton:
    """What the output must hold: the trained model, merged unless the output is an adapter."""
    place = trained.checkpoint.place
    if is_adapter(folder):
        if not trained.adapter:
            raise VerificationError(f"{folder} is an adapter, but {place} holds a full model. Check both paths.")
        return trained
    if trained.adapter and trained.adapter.guessed_alpha is not None:
        raise VerificationError(
            f"{folder} is a merge, which cannot be checked without the adapter's lora_alpha, and {place} does not "
            "store that. Pass --lora-alpha or --adapter-config."
        )
    expected = merged(trained, options.threads) if trained.adapter else trained
    if (folder / "config.json").is_file() and not expected.base.tensors:
        # With no base to list them, weights that the class does not load (MTP layers) must not count as strays.
        return replace(expected, base=Base(folder, str(folder)))
    return expected


def _losses(expected: Skeleton, verification: Verification) -> list[str]:
    checkpoint = expected.checkpoint
    held = [*expected.adapter.tensors.values()] if expected.adapter else [*expected.weights.values()]
    held += [*expected.carried.values(), *expected.extras.tensors()]
    losses = ["the optimizer's state, which resuming needs"] if checkpoint.optimizer else []
    losses += [f"the weights' {describe(checkpoint).dtype} precision"] if verification.is_rounded else []
    losses += [f"model {some(checkpoint.other_models)}"] if checkpoint.other_models else []
    others = {fate.loss for fate in unused_tensors(expected, held, expected.fates).values()}
    others |= {f"the tensor {name}" for name in verification.absent_extras}
    others |= {"the unmerged adapter"} if expected.unmerged else set()
    return losses + sorted(filter(None, others))
