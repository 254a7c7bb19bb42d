"""A tensor for each name of the model, and the refusals for missing, unexpected and misshapen keys."""

from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.libraries.state import KeyMatch, with_aliases
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import NoteKind, Notes
from fsdp_convert.skeleton.matching import IF_BASE_IS_RIGHT, ModelMatch, other_names
from fsdp_convert.skeleton.unnamed import is_shadow_list
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import tensor_kind


def refuse_flat(names: list[str], tensors: dict[str, Lazy]) -> None:
    if names:
        listed = some(f"{name} {list(tensors[name].shape)}" for name in names)
        raise CheckpointError(
            f"These tensors are flat or empty: {listed}. They were lost when saved: one rank wrote its own piece of "
            "each in place of the whole, as happens when a compiled or unwrapped model's state dict is taken "
            "outside FSDP. They cannot be recovered from this checkpoint; save again from the FSDP-wrapped model."
        )


def check_shapes(match: ModelMatch, tensors: dict[str, Lazy]) -> None:
    keys = KeyMatch(tensors, match.architecture.shapes)
    if wrong := keys.wrong_shape:
        flat = [name for name in wrong if len(tensors[name].shape) == 1 < len(keys.shapes[name])]
        refuse_flat(flat or [name for name in wrong if not tensors[name].numel], tensors)
        listed = "".join(
            f"\n- {name}: {list(tensors[name].shape)} in the checkpoint, {list(keys.shapes[name])} in the base"
            for name in wrong[:5]
        )
        advice = IF_BASE_IS_RIGHT
        if not match.checkpoint.contents.has_whole_shapes:
            last = max(file.name for file in match.checkpoint.contents.shard_files)
            lost = f"the last rank's shard-*.safetensors files are missing, or {last} is a duplicate"
            advice = f"If --base is the model that training started from, {lost}."
        raise ModelError(
            f"{match.base.name} does not fit the checkpoint in {counted(len(wrong), 'tensor')}. {advice}{listed}"
        )


def _refuse_codes(match: ModelMatch) -> None:
    """8-bit floats are values in their own right unless the base is quantised, or `skip_state` finds their scales."""
    codes = [name for name, t in match.loaded.tensors.items() if t.dtype.is_floating_point and t.dtype not in FLOATS]
    if codes and match.base.is_quantized:
        raise ModelError(
            f"The checkpoint holds {some(codes, 2)} as quantised 8-bit codes, which is supported only for an adapter's "
            "frozen weights. Save the model dequantised, or pass --raw to consolidate the tensors as they are."
        )


def full_weights(match: ModelMatch, notes: Notes) -> dict[str, Lazy]:
    """The tensor for each name of the model's state dict."""
    _refuse_codes(match)
    check_shapes(match, match.loaded.tensors)
    architecture = match.architecture
    weights = with_aliases(match.loaded.tensors | _frozen_from_base(match, notes), architecture.ties)
    for name in (name for name in architecture.shapes if name not in weights):
        if name in match.from_base.tensors:
            weights[name] = match.from_base.tensors[name]
            is_expected = match.options.frozen_from_base or is_shadow_list(match.checkpoint.tensors, match.prefix)
            kind: NoteKind = "note" if is_expected else "warning"
            text = f"the checkpoint lacks the buffer {tensor_kind(name)}; the base's is used"
            notes.add(kind, "buffer-from-base", text)
        elif not architecture.may_be_absent(name):
            raise ModelError(
                f"Neither the checkpoint nor the base holds the buffer {name}. Pass a --base with weights."
            )
    return weights


def _frozen_from_base(match: ModelMatch, notes: Notes) -> dict[str, Lazy]:
    """The base's values for the parameters that the checkpoint lacks, which are taken only if the user asks."""
    if not match.missing:
        return {}
    if failures := match.loaded.failures:
        raise ModelError(
            f"transformers cannot convert {some(failures, 1)}. Check that --base is the model that training started "
            "from, or use --raw to consolidate the tensors under their own names."
        )
    base, shapes = match.base_weights, match.architecture.shapes
    lacks = f"The checkpoint lacks {counted(len(match.missing), 'parameter')} of {match.architecture.class_name}"
    if not match.options.frozen_from_base:
        if (match.unexpected or match.outside) and (
            error := other_names(match.renamed, match.architecture, match.base)
        ):
            raise error
        backbone, head = match.architecture.backbone, match.architecture.embeddings[1]
        only_head = all(not name.startswith(backbone) if backbone else name == head for name in match.missing)
        advice = "If the head was left out on purpose, pass --model-class with the bare model's class. " * only_head
        raise ModelError(
            f"{lacks}: {some(match.missing)}. They are not filled from the base, whose values would be untrained. If "
            f"they were frozen and left out of the save, pass --frozen-from-base. {advice}"
            f"If the save is incomplete, use another step. {IF_BASE_IS_RIGHT}"
        )
    if absent := [name for name in match.missing if name not in base or base[name].shape != shapes[name]]:
        raise ModelError(
            f"{lacks}, and {match.base.name} does not hold {some(absent)} in the trained shape either. Pass as --base "
            "the model, with its weights, exactly as training started from it."
        )
    if lost := sorted(set(match.missing).intersection(match.trained or ())):
        raise ModelError(
            f"{lacks}, and its optimizer trained {some(lost)}, so those were not frozen and the base's values would "
            "be wrong. Use another step."
        )
    notes.add(
        "assumption",
        "frozen-from-base",
        f"{counted(len(match.missing), 'parameter')} that the checkpoint lacks stayed frozen, and come from the base: "
        + some(dict.fromkeys(map(tensor_kind, match.missing)), 24),
    )
    return {name: base[name] for name in match.missing}


def _is_the_base_s_class(match: ModelMatch) -> bool:
    if match.base.named_class:
        return match.base.named_class == match.architecture.class_name
    return match.architecture.parameters.keys() <= match.base_weights.keys()


def passthrough_tensors(match: ModelMatch, unexpected: dict[str, Lazy]) -> dict[str, Lazy]:
    """What the base repo holds but its class does not load, such as MTP layers. Trained copies come first."""
    unloaded = match.from_base.unmatched
    trained = {name: tensor for name, tensor in unexpected.items() if name in unloaded}
    names = unloaded.keys() - match.architecture.computed(unloaded) - trained.keys()
    if not names or not _is_the_base_s_class(match):
        return trained
    # Layers that training removed are unloaded only under the corrected config.
    names &= match.architecture.as_base(match.base.plain_config).match_base(match.base.tensors).unmatched.keys()
    return trained | {name: unloaded[name] for name in sorted(names)}


def refuse_unexpected(match: ModelMatch, unexpected: dict[str, Lazy]) -> None:
    """A tensor inside the model that its class has no place for would change what the model computes."""
    if inside := list(filter(match.is_inside, unexpected)):
        advice = "If they belong to a PEFT method other than LoRA, pass --adapter-config. " * match.is_peft
        raise ModelError(
            f"{match.architecture.class_name} from {match.base.name} has no place for {counted(len(inside), 'tensor')} "
            f"of the checkpoint: {some(inside)}. {advice}{IF_BASE_IS_RIGHT}{match.architecture.upgrade_advice}"
        )
