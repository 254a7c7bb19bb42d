"""`verify --against`: a converted folder, from any tool, set against its checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.commands.run import Job, describe
from fsdp_convert.errors import ModelError, VerificationError
from fsdp_convert.messages import some
from fsdp_convert.options import VerifyOptions
from fsdp_convert.plan.raw import raw_tensors
from fsdp_convert.publish.record import Record
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check, Notes, Source
from fsdp_convert.skeleton.skeleton import Skeleton, build_skeleton
from fsdp_convert.storage.remote import open_place
from fsdp_convert.verification.levels import Verification, verify_raw
from fsdp_convert.verification.output import is_adapter

_NO_LOSS = ("optimizer state", "a buffer", "a frozen weight, as")  # the optimizer is named apart


def _as_recorded(options: VerifyOptions, record: Record) -> VerifyOptions:
    """What the conversion was told need not be typed again."""
    known: dict[str, Any] = {name: record.options.get(name) for name in ("select", "model_class", "adapter_name")}
    if record.kind != "adapter" and options.adapter_config is None:  # an adapter's own config says more
        known["lora_alpha"] = record.options.get("lora_alpha")
    if record.base and options.base is None:
        known |= {"base": record.base.get("id"), "base_revision": record.base.get("revision")}
    return replace(options, **{name: value for name, value in known.items() if getattr(options, name) is None})


class Reconciliation:
    def __init__(self, folder: Path, record: Record | None, options: VerifyOptions, notes: Notes) -> None:
        assert options.against is not None
        if record and record.kind == "resume":
            raise VerificationError(f"{folder} is for resuming, and is checked by its checksums alone. Drop --against.")
        self.record, self.options, self.notes = record, options, notes
        self.job = Job(options.against, _as_recorded(options, record) if record else options, Group())
        if record and options.step is None and record.source.get("step") in self.job.step_numbers():
            self._assume(step=record.source["step"])
        self.checkpoint, found = self.job.only_checkpoint()
        notes.extend(found)
        self.folder = open_place(str(folder), self.job.group.store)
        self.is_adapter, self.has_config = is_adapter(self.folder), (self.folder / "config.json").is_file()

    def run(self) -> tuple[Source, list[Check], list[str]]:
        """The checkpoint, the checks that the folder passed, and what deleting the checkpoint would lose."""
        checkpoint, source = self.checkpoint, describe(self.checkpoint)
        checks, is_rounded, unused = self._compare_raw() if self._is_raw() else self._compare_model()
        losses = ["the optimizer's state, which resuming needs"] if checkpoint.optimizer else []
        losses += [f"the weights' {source.dtype} precision"] if is_rounded else []
        losses += [f"model {some(checkpoint.other_models)}"] if checkpoint.other_models else []
        losses += sorted({reason.removeprefix("part of ") for reason in unused if not reason.startswith(_NO_LOSS)})
        return source, checks, losses

    def _assume(self, **options: Any) -> None:
        self.job.options = replace(self.job.options, **options)

    def _is_raw(self) -> bool:
        """Bare weights, as `accelerate merge-weights` leaves them, are a model only with --base and without LoRA."""
        if self.record:
            return self.record.kind == "raw"
        if self.is_adapter or self.has_config:
            return False
        self.notes.add("note", f"{self.folder} has no config.json, so only its weights are checked")
        return self.options.base is None or bool(adapter_names(list(self.checkpoint.tensors)))

    def _compare_raw(self) -> tuple[list[Check], bool, list[str]]:
        tensors, unused = raw_tensors(self.checkpoint)
        checks, is_rounded = verify_raw(self.folder, tensors, self.checkpoint)
        return checks, is_rounded, list(unused.values())

    def _compare_model(self) -> tuple[list[Check], bool, list[str]]:
        trained = self._trained()
        expected = self._expected(trained)
        if self.has_config and not expected.base.tensors:
            # With no base to list them, weights that the class does not load (MTP layers) must not count as strays.
            expected = replace(expected, base=Base(self.folder, str(self.folder)))
        verification = Verification(self.checkpoint, trained, expected, self.job.group, self.options.device, self.notes)
        checks = verification.run(self.folder, "full", self.options.prompt)
        unused = [*expected.unused.values(), *(f"the tensor {name}" for name in verification.absent_extras)]
        unused += ["the unmerged adapter"] if trained.adapter and not expected.adapter else []
        return checks, verification.is_rounded, unused

    def _trained(self) -> Skeleton:
        """The model in the checkpoint. The output is believed only about what nothing else tells."""
        options, has_own = self.job.options, self.checkpoint.records.adapter_config(self.job.options.adapter_name)
        if self.is_adapter and not (options.adapter_config or options.lora_alpha or has_own):
            self._assume(adapter_config=self.folder.path)
            self.notes.add(
                "assumption", "the output's adapter_config.json is right; the shards cannot confirm its alpha"
            )
        return build_skeleton(self.checkpoint, self._base(), self.job.options, self.notes)

    def _base(self) -> Base:
        try:
            return self.job.bases.find(self.checkpoint, self.job.options, self.notes)
        except ModelError:
            if self.options.base is not None:
                raise
            if self.is_adapter and (
                name := read_json(self.folder / "adapter_config.json").get("base_model_name_or_path")
            ):
                return self.job.bases.open(name, None)
            if not self.has_config:
                raise
        self.notes.add("assumption", "the output's config.json is right; only --base can confirm it")
        return Base(self.folder, str(self.folder), is_own_config=True)

    def _expected(self, trained: Skeleton) -> Skeleton:
        """What the output must hold: the trained model, merged unless the output is an adapter."""
        if self.is_adapter and not trained.adapter:
            raise VerificationError(
                f"{self.folder} is an adapter, but {self.checkpoint.place} holds a full model. Check both paths."
            )
        if self.is_adapter or not trained.adapter:
            return trained
        if trained.adapter.guessed_alpha is not None:
            raise VerificationError(
                f"{self.folder} is a merge, which cannot be checked without the adapter's lora_alpha, and "
                f"{self.checkpoint.place} does not store that. Pass --lora-alpha or --adapter-config."
            )
        return self.job.merged(trained, self.notes)
