"""The adapter in a checkpoint: its config, the tensors of its file, and the frozen weights that it adapts."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from fsdp_convert.checkpoint.adapters import UNNAMED, adapter_names
from fsdp_convert.checkpoint.lora_settings import find_lora_settings, sign_of_qlora
from fsdp_convert.checkpoint.skip_reasons import Skip, SkippedTensors, SkipReason
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.libraries.peft import experts, merge
from fsdp_convert.libraries.peft.model import PeftModel, copied_names, refuse_unknown_variants, untrained_token_rows
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.lora.file import fit_adapter_file, prompt_encoders, prompt_tensors, require_inferable
from fsdp_convert.skeleton.lora.stored import StoredAdapter, compare_with_base, read_adapter, unsaved_names
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.skipping import skip_spares
from fsdp_convert.skeleton.weights import check_shapes
from fsdp_convert.tensors.compare import is_copy
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.views import concat, narrow

# Initialisers that change the base. Only the first kind gives the same result again from the base alone.
_REPEATABLE = re.compile(r"pissa|olora|kasa")
_APPROXIMATE = re.compile(r"pissa_niter_\d+|loftq")
_DATA_DRIVEN = re.compile(r"corda|astra|lora_ga")


@dataclass
class Adapter:
    name: str  # as it was called in training
    config: dict[str, Any]
    tensors: dict[str, Lazy]  # as its file names them
    model: PeftModel  # on the meta device
    weights: dict[str, Lazy]  # the base model's, as far as the checkpoint and the base hold them
    changed: list[str]  # those of them that were frozen, yet are not the base's that users will load the adapter on
    lost: list[str]  # the base model's parameters that neither holds
    needs_initialiser: bool  # the base's weights are right only once the adapter's initialiser has changed them
    unexpected: dict[str, Lazy]

    @property
    def is_prompt(self) -> bool:
        return bool(self.model.active_peft_config.is_prompt_learning)

    @property
    def replaced(self) -> set[Lazy]:
        """The frozen originals of the modules that were trained as copies. The model never runs them."""
        return {self.weights[name] for name in copied_names(self.model) if name in self.weights}

    @property
    def why_not_streamed(self) -> str | None:
        """What makes this more than the LoRA that the streaming merge knows, if anything."""
        if self.needs_initialiser:
            return f"LoRA initialised with {_initialiser(self.config)}"
        return merge.why_not_streamed(self.model, self.config)

    @property
    def is_on_fused_experts(self) -> bool:
        return bool(experts.fused_layers(self.model, self.tensors))

    def with_split_experts(self, architecture: Architecture) -> "Adapter | None":
        if not self.is_on_fused_experts:
            return None
        config, tensors, model = experts.split_experts(architecture, self.model, self.config, self.tensors)
        return replace(self, config=config, tensors=tensors, model=model)

    def require_mergeable(self) -> None:
        if self.is_prompt:
            raise ModelError("A learnt prompt changes no weights, so there is nothing to merge. Drop --merge.")
        refuse_unknown_variants(self.config)
        if self.needs_initialiser and _DATA_DRIVEN.fullmatch(start := _initialiser(self.config)):
            raise ModelError(
                f"The adapter's initialiser, {start}, changed the base by way of training data, and the checkpoint "
                "does not hold the changed weights. Pass the changed (residual) model as --base, with an "
                '--adapter-config in which "init_lora_weights" is true.'
            )


def recover_adapter(
    match: ModelMatch, skipped: SkippedTensors, notes: Notes, *, is_resized: bool, drops_frozen: bool, needs_alpha: bool
) -> Adapter:
    """Work out the adapter's file from the stored tensors, and add the skip reasons of those that it leaves out."""
    key, name = _choose_adapter(match, notes)
    modules, is_alone = match.sorted.lora.get(key, {}), len(match.sorted.lora) < 2
    settings = find_lora_settings(match.checkpoint.sidecars, name, modules, match.options, notes, is_alone=is_alone)
    stored = read_adapter(match, key, name, is_resized)
    check_shapes(match, stored.held | stored.copies)
    if not settings.is_whole_config:
        require_inferable(stored)
    if needs_alpha:
        settings.require_alpha(match.checkpoint.place)
    stored = compare_with_base(stored, settings.fields.get("bias", "none"), whole=drops_frozen)
    prompt = prompt_tensors(match, name, settings.fields, skipped) if match.is_prompt else {}
    config, tensors, model = fit_adapter_file(stored, settings, prompt)
    weights, lost = _base_weights(stored, model)
    _skip_adapters(stored, key, [*tensors.values(), *untrained_token_rows(model, weights)], skipped)
    _skip_frozen(stored, skipped)

    start = _initialiser(config)
    changes_base = any(kind.fullmatch(start) for kind in (_REPEATABLE, _APPROXIMATE, _DATA_DRIVEN))
    needs_initialiser = changes_base and (not stored.holds_base or bool(stored.packed))
    if settings.origin is None:
        notes.add(
            "assumption",
            "plain-lora-assumed",
            "plain LoRA: the shards cannot show rsLoRA, alpha_pattern or a PiSSA-like start (--adapter-config can)",
        )
    _report_qlora(stored, notes)
    changed = _report_base(stored, start, drops_frozen, notes)
    _report_losses(stored, lost, start if needs_initialiser else "", notes)
    base_name = None if match.base.is_own_config else match.base.name
    return Adapter(
        name=name,
        config=config | {"base_model_name_or_path": base_name, "inference_mode": True},
        tensors=tensors,
        model=model,
        weights=weights,
        changed=changed,
        lost=lost,
        needs_initialiser=needs_initialiser,
        unexpected=match.unexpected if settings.is_lora or match.is_prompt else {},
    )


def _choose_adapter(match: ModelMatch, notes: Notes) -> tuple[str, str]:
    """The adapter's name in the checkpoint's keys, and the name that it had in training."""
    stored = sorted(prompt_encoders(match) if match.is_prompt else match.sorted.lora)
    in_optimizer = [name for name in adapter_names(match.trained or []) if name != UNNAMED]
    wanted = match.options.adapter_name
    if stored in ([UNNAMED], []):
        if wanted and in_optimizer and wanted not in in_optimizer:
            raise ModelError(f"--adapter-name {wanted} is not in the checkpoint, which holds {some(in_optimizer)}.")
        return UNNAMED, wanted or (in_optimizer[0] if len(in_optimizer) == 1 else "default")
    if wanted and wanted not in stored:
        raise ModelError(f"--adapter-name {wanted} is not in the checkpoint, which holds {some(stored)}.")
    candidates = [wanted] if wanted else [name for name in stored if name in in_optimizer] or stored
    if len(candidates) > 1 and "default" not in candidates:
        raise ModelError(f"The checkpoint holds several adapters: {some(candidates)}. Pass --adapter-name.")
    name = candidates[0] if len(candidates) == 1 else "default"
    if len(stored) > 1 and not wanted:
        notes.add(
            "note", "other-adapters", f"took the adapter {name}; --adapter-name takes {some(set(stored) - {name})}"
        )
    return name, name


def _initialiser(config: dict[str, Any]) -> str:
    """KaSA cuts the base's smallest singular values as the adapter is added, whatever the factors start as."""
    return "kasa" if config.get("kasa_config") else str(config.get("init_lora_weights")).lower()


def _base_weights(stored: StoredAdapter, model: PeftModel) -> tuple[dict[str, Lazy], list[str]]:
    """The checkpoint's tensors, else the base's; and the parameters that neither has."""
    match, copied, shapes = stored.match, set(copied_names(model)), stored.match.architecture.shapes
    # Trainer saves a trained copy under its original's name.
    originals = {name: t for name, t in stored.held.items() if name not in copied or name in stored.copies}
    weights = {}
    for name, tensor in match.base_weights.items():
        if tensor.shape == shapes[name]:
            weights[name] = tensor
        elif name in match.architecture.buffers and shapes[name] == (1, match.architecture.vocabulary):
            # Resizing pads a bias on the logits with zeros, as in Marian, and PEFT saves no buffers.
            zeros = InMemory(torch.zeros(shapes[name], dtype=tensor.dtype))
            weights[name] = narrow(concat([tensor, zeros], 1), 1, 0, shapes[name][1])
    weights |= with_aliases(originals, match.architecture.ties)
    known = weights.keys() | copied | match.architecture.never_saved
    return weights, [name for name in match.architecture.parameters if name not in known]


def _skip_adapters(stored: StoredAdapter, key: str, kept: list[Lazy], skipped: SkippedTensors) -> None:
    """`key` is the adapter's name in the checkpoint's keys, and `kept` is all that a spare copy may repeat."""
    found = stored.match.sorted
    own = list(found.spare)
    for name, modules in found.lora.items():
        tensors = [tensor for parts in modules.values() for tensor in parts.values()]
        if name == key:
            own += tensors
        else:
            skipped.add(tensors, Skip(SkipReason.OTHER_ADAPTER, name))
    for name, copies in found.copies.items():
        if name in (stored.name, UNNAMED):
            own += copies.values()
        else:
            skipped.add(copies.values(), Skip(SkipReason.OTHER_ADAPTER, name))
    skipped.add(stored.idle, SkipReason.IDLE)
    skip_spares(set(own) - {*kept, *stored.idle}, kept, skipped)


def _skip_frozen(stored: StoredAdapter, skipped: SkippedTensors) -> None:
    match, changed = stored.match, set(stored.changed)
    skipped.add((match.loaded.tensors[name] for name in stored.packed), SkipReason.QUANTISED)
    for name, tensor in stored.held.items():
        reason = SkipReason.FROZEN_CHANGED if name in changed else SkipReason.FROZEN_UNCHECKED
        skipped.add([tensor], SkipReason.FROZEN if name in stored.same else reason)
    # Modules that training's class had and the installed one does not load.
    for name in match.unexpected.keys() & match.from_base.unmatched.keys():
        tensor = match.unexpected[name]
        is_same = match.base.is_downloaded and is_copy(tensor, match.from_base.unmatched[name])
        skipped.add([tensor], SkipReason.FROZEN if is_same else SkipReason.FROZEN_UNCHECKED)


def _report_qlora(stored: StoredAdapter, notes: Notes) -> None:
    base = stored.match.base
    if base.is_quantized or (stored.holds_base and not stored.packed):
        return
    if sign := "the checkpoint's frozen weights" if stored.packed else sign_of_qlora(stored.match.checkpoint.sidecars):
        notes.add(
            "note",
            "frozen-quantised",
            f"training saw quantised weights (going by {sign}), and those of {base.name} are not, so on them the "
            "adapter gives somewhat other outputs than the live model. For the live model's, pass the quantised "
            "model as --base",
        )


def _report_base(stored: StoredAdapter, start: str, drops_frozen: bool, notes: Notes) -> list[str]:
    """Say how far the base is known to be the adapter's, and return the frozen weights in which it is not."""
    base, changed = stored.match.base, stored.changed
    if not stored.holds_base or not base.tensors:
        lacking = "the base has no" if stored.holds_base else "the checkpoint has no frozen"
        notes.add(
            "assumption",
            "adapter-base-assumed",
            f"{base.name} is the model that the adapter was trained on, which is unchecked, as {lacking} weights. "
            "A new adapter after SFT needs SFT's adapter or model as --base, and QLoRA saw the 4-bit model",
        )
    elif drops_frozen and not base.is_downloaded:
        notes.add(
            "assumption",
            "frozen-unchecked",
            f"the checkpoint's frozen weights are those of {base.name}. They are unchecked but for the start of "
            f"{counted(stored.compared, 'tensor')}; after `hf download {base.name}` all are compared",
        )
    if not changed:
        return []
    only_adapted = all(name.removesuffix(".weight") in stored.modules for name in changed)
    if only_adapted and _REPEATABLE.fullmatch(start):
        notes.add(
            "note",
            "initialiser-changed-base",
            f"{start} changed the adapted layers' frozen weights; PEFT repeats that on loading",
        )
        return []
    hint = " Only adapted layers differ, as after PiSSA, OLoRA or an earlier merge." if only_adapted else ""
    notes.add(
        "warning",
        "frozen-differ",
        f"the frozen weights in the checkpoint differ from those of {base.name} ({len(changed)} of "
        f"{stored.compared} compared, such as {changed[0]}).{hint} --merge uses the checkpoint's; the adapter "
        "alone works only on the model that it was trained on. If an earlier adapter was merged into that, pass it as "
        "--base",
    )
    return changed


def _report_losses(stored: StoredAdapter, lost: list[str], start: str, notes: Notes) -> None:
    """What the live model had and no file holds. `start` is an initialiser that has to be run again, if any."""
    if lost and stored.match.base.tensors:
        notes.add(
            "warning",
            "new-weights-unsaved",
            f"{some(lost)} were new or resized for training, but frozen and not saved. Loading the adapter "
            "makes them up at random again",
        )
    if unsaved := unsaved_names(stored.match):
        notes.add(
            "warning",
            "trained-weights-unsaved",
            f"{some(unsaved)} were trained, as the optimizer's state shows, but not saved: their training is LOST, "
            "and the base's values stand in. PEFT saves such parameters only if `modules_to_save` lists them",
        )
    if start and not _REPEATABLE.fullmatch(start):
        notes.add(
            "warning",
            "initialiser-unrepeatable",
            f"the initialiser {start} changed the base in a way that cannot be repeated exactly, and the checkpoint "
            "does not hold the changed weights. The adapter is exact only on that changed (residual) model",
        )
