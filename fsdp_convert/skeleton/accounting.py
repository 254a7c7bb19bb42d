"""Every parameter gets a named origin and every stored tensor a named fate, or the conversion is refused."""

import re
from dataclasses import replace

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.libraries.transformers.blueprint import named_class
from fsdp_convert.libraries.transformers.conversions import load_as_saved, shapes_of
from fsdp_convert.libraries.transformers.ties import with_aliases
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.fit import Fit, is_computed, stale_names
from fsdp_convert.tensors.lazy import Lazy


def refuse_flat(names: list[str], tensors: dict[str, Lazy]) -> None:
    if names:
        listed = some(f"{name} {list(tensors[name].shape)}" for name in names)
        raise CheckpointError(
            f"These tensors are flat or empty: {listed}. They were lost when saved: one rank wrote its own piece of "
            "each in place of the whole, as happens when a compiled or unwrapped model's state dict is taken "
            "outside FSDP. They cannot be recovered from this checkpoint; save again from the FSDP-wrapped model."
        )


def check_shapes(fit: Fit, checkpoint: Checkpoint, tensors: dict[str, Lazy]) -> None:
    expected = shapes_of(fit.model)
    wrong = [name for name, tensor in tensors.items() if tensor.shape != expected[name]]
    refuse_flat(
        [name for name in wrong if len(tensors[name].shape) == 1 < len(expected[name]) or not tensors[name].numel],
        tensors,
    )
    if wrong:
        listed = "".join(
            f"\n- {name}: {list(tensors[name].shape)} in the checkpoint, {list(expected[name])} in the base"
            for name in wrong[:5]
        )
        advice = "Pass the model that training started from as --base."
        if checkpoint.contents.format == "per-rank safetensors":
            advice += " If it is, the last rank's shard-*.safetensors files are missing: copy them here."
        raise ModelError(
            f"{fit.base.name} does not fit the checkpoint in {counted(len(wrong), 'tensor')}. {advice}{listed}"
        )


def full_weights(fit: Fit, checkpoint: Checkpoint, notes: Notes) -> dict[str, Lazy]:
    check_shapes(fit, checkpoint, fit.placed.tensors)
    if missing := fit.missing():
        advice = "If the head was left out on purpose, pass --model-class with the bare model's class. "
        only_head = not any(name.startswith(f"{fit.model.base_model_prefix}.") for name in missing)
        raise ModelError(
            f"The checkpoint lacks {counted(len(missing), 'parameter')} of {fit.blueprint.class_name}: "
            f"{some(missing)}. They are not filled from the base, whose values would be untrained. {advice * only_head}"
            "Check that --base is the model that training started from, or use another step."
        )
    weights = with_aliases(fit.placed.tensors, fit.groups)
    optional = fit.model._keys_to_ignore_on_load_missing or ()
    for name in (name for name in shapes_of(fit.model) if name not in weights):
        if name in fit.from_base.tensors:
            weights[name] = fit.from_base.tensors[name]
            notes.add("warning", f"the checkpoint lacks the buffer {re.sub(r'[0-9]+', '*', name)}; the base's is used")
        elif not (is_computed(name) or any(re.search(pattern, name) for pattern in optional)):
            raise ModelError(
                f"Neither the checkpoint nor the base holds the buffer {name}. Pass a --base with weights."
            )
    return weights


def _is_the_base_s_class(fit: Fit) -> bool:
    if named := named_class(fit.base.config):
        return named == fit.blueprint.class_name
    supplied = with_aliases(fit.from_base.tensors, fit.groups)
    return all(name in supplied for name, _ in fit.model.named_parameters())


def carried_tensors(fit: Fit, strays: dict[str, Lazy], notes: Notes) -> dict[str, Lazy]:
    """What the base repo holds but its class does not load, such as MTP layers. Trained copies come first."""
    unloaded = fit.from_base.unplaced
    trained = {name: tensor for name, tensor in strays.items() if name in unloaded}
    names = unloaded.keys() - stale_names(fit.model, unloaded) - trained.keys()
    if not names or not _is_the_base_s_class(fit):
        return trained
    # Layers that training removed are unloaded only under the corrected config.
    names &= load_as_saved(replace(fit.blueprint, config=fit.base.config).shared(), fit.base.tensors).unplaced.keys()
    if names:
        notes.add("note", f"carried over from the base, whose class does not load them: {some(sorted(names), 2)}")
    return trained | {name: unloaded[name] for name in sorted(names)}


def extra_tensors(fit: Fit, strays: dict[str, Lazy], outside: dict[str, Lazy], notes: Notes) -> dict[str, Lazy]:
    """Tensors that lie outside the model, such as a value head. One inside it would change what it computes."""
    children = {name for name, _ in fit.model.named_children()}
    if inside := [name for name in strays if name.partition(".")[0] in children]:
        advice = (
            "If they belong to a PEFT method other than LoRA, pass --adapter-config. Otherwise pass"
            if fit.is_peft
            else "Pass"
        )
        raise ModelError(
            f"{fit.blueprint.class_name} from {fit.base.name} has no place for {counted(len(inside), 'tensor')} of "
            f"the checkpoint: {some(inside)}. {advice} the model that training started from as --base, or --raw "
            "to consolidate the tensors under their own names."
        )
    shared = fit.prefix
    while not all(key.startswith(shared) for key in outside):
        shared = shared[: shared.rfind(".", 0, -1) + 1]
    extras = strays | {key.removeprefix(shared): tensor for key, tensor in outside.items()}
    if extras:
        notes.add("warning", f"{some(extras, 3)}: no place in {fit.blueprint.class_name}, so written under extra/")
    return extras


def unused_tensors(fit: Fit, checkpoint: Checkpoint) -> dict[str, str]:
    """The stored tensors that no output holds, each with the reason."""
    reasons = {key: str(fate) for key, fate in checkpoint.set_aside.items()}
    for key in checkpoint.tensors:
        owner = max(
            (prefix for prefix in (fit.prefix, *fit.other_models) if key.startswith(prefix)),
            key=len,
            default=fit.prefix,
        )
        if owner != fit.prefix:
            reasons[key] = f"part of the model {fit.other_models[owner]}"
    stale = stale_names(fit.model, fit.placed.unplaced)
    return reasons | {fit.prefix + name: "a buffer that the model computes for itself" for name in stale}
