"""An adapter's config and tensors as its files hold them, proven by PEFT's own loader."""

import re
from collections.abc import Iterator

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, PROMPT_PREFIX, plain_name, variant_parts
from fsdp_convert.checkpoint.lora_settings import LoraSettings
from fsdp_convert.checkpoint.skip_reasons import Skip, SkippedTensors, SkipReason
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.peft.configs import inferred_configs, rank_of, whole_modules
from fsdp_convert.libraries.peft.model import (
    PeftError,
    PeftModel,
    copied_names,
    encode_prompt,
    frozen_keys,
    load_adapter,
    refuse_unknown_variants,
    root_of,
    tied_token_modules,
    wrap,
)
from fsdp_convert.libraries.releases import may_need_newer
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.messages import some
from fsdp_convert.skeleton.lora.stored import StoredAdapter
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.skipping import skip_spares
from fsdp_convert.tensors.compare import same_values
from fsdp_convert.tensors.lazy import InMemory, Lazy


def fit_adapter_file(
    stored: StoredAdapter, settings: LoraSettings, prompt: dict[str, Lazy]
) -> tuple[Json, dict[str, Lazy], PeftModel]:
    """The first config under which PEFT loads the tensors with none missing, left over or misshapen.

    With it come the tensors as the file names them, and PEFT's model on the meta device.
    """
    configs = _saved_configs(stored, settings.fields) if settings.is_whole_config else _inferred(stored, settings)
    failures = []
    for config in configs:
        try:
            model = wrap(stored.match.architecture.build(), config)
            tensors = (prompt or _own_tensors(stored, settings, model)) | _model_tensors(stored, model)
            faults = load_adapter(model, tensors).faults()
            if uncopied := sorted(stored.copies.keys() - copied_names(model)):
                faults.append(f"its modules_to_save lacks {some(uncopied, 2)}")
        except PeftError as error:
            faults = [error.fault]
        if not faults:
            return config, tensors, model
        failures.append("; ".join(faults))
    refuse_unknown_variants(settings.fields)
    raise _contradiction(stored, settings, failures[0] if settings.is_whole_config else failures[-1])


def _saved_configs(stored: StoredAdapter, config: Json) -> Iterator[Json]:
    yield config
    if stored.was_renamed and stored.layers:
        for inferred in inferred_configs(stored.match.architecture, stored.layers, set(), set()):
            yield config | {"target_modules": inferred["target_modules"]}


def require_inferable(stored: StoredAdapter) -> None:
    """Raise if the checkpoint holds something whose meaning only a saved config can give."""
    if stored.match.is_prompt:
        what = "a PEFT prompt, and only its config tells prompt, prefix and P-tuning apart"
    elif not stored.modules:
        what = "a PEFT method other than LoRA"
    elif others := {part for parts in stored.modules.values() for part in variant_parts(parts)}:
        what = f"a variant of LoRA with its own {some(sorted(others), 2)}"
    elif len(stored.layers) < len(stored.modules):
        what = "trainable tokens, whose ids are not stored"
    elif any(module.endswith(".base_layer.out_proj") for module in stored.modules):
        what = "LoRA on MultiheadAttention, whose scale depends on the version of PEFT that trained it"
    else:
        return
    raise ModelError(
        f"The checkpoint holds {what} ({some(stored.match.unexpected or stored.match.tensors, 2)}). Pass "
        "--adapter-config with the adapter_config.json of the training run "
        "(`peft_config.save_pretrained(folder)` writes one)."
    )


def _inferred(stored: StoredAdapter, settings: LoraSettings) -> Iterator[Json]:
    adapted = [plain_name(module) for module in stored.modules]
    copied = whole_modules(stored.match.architecture.module, _copied_tensors(stored), adapted)
    biases = {name for name in stored.saved_with_adapter if name.endswith("bias") and not _is_inside(name, copied)}
    told = {key: value for key, value in settings.fields.items() if key != "r"}
    for config in inferred_configs(stored.match.architecture, stored.layers, copied, biases):
        yield (config := config | told)
        if config["task_type"] and stored.match.base.tensors and not stored.match.missing:
            yield config | {"task_type": None}  # a task makes PEFT expect a trained head, and this one is the base's


def _is_inside(name: str, modules: set[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _copied_tensors(stored: StoredAdapter) -> set[str]:
    """Those of `modules_to_save`. Trainer's keys do not mark them, but the optimizer's do."""
    if (trained := stored.match.trained) is not None:
        marked = {name.partition(".modules_to_save.")[0] for name in trained if ".modules_to_save." in name}
        return {name for name in stored.held if _is_inside(name, marked)} | stored.copies.keys()
    if stored.holds_base:
        return set(stored.copies)
    return (stored.saved_with_adapter - _merely_resized(stored)) | stored.copies.keys()


def _merely_resized(stored: StoredAdapter) -> set[str]:
    """PEFT saves both embeddings of a resized model, trained or not. Tied ones that differ can only be copies."""
    pair = {name for name in stored.match.architecture.embeddings if name is not None and name in stored.held}
    if not stored.is_resized or len(pair) < 2:
        return set()
    are_tied = any(pair <= set(group) for group in stored.match.architecture.ties)
    return set() if are_tied and not same_values(*(stored.held[name] for name in pair)) else pair


def _own_tensors(stored: StoredAdapter, settings: LoraSettings, model: PeftModel) -> dict[str, Lazy]:
    """The tensors that the method adds to the model."""
    tied = tied_token_modules(model)
    tensors = {
        f"{PEFT_PREFIX}{module}.{part}": tensor
        for module, parts in stored.modules.items()
        if module not in tied
        for part, tensor in parts.items()
    }
    if settings.is_lora:
        return tensors
    match = stored.match
    own = {PEFT_PREFIX + key: t for key, t in match.tensors.items() if plain_name(key) in match.unexpected}
    outer = match.prefix.removesuffix(PEFT_PREFIX)
    own |= {key.removeprefix(outer): t for key, t in match.outside.items()}  # what layers share, as in VeRA
    # The adapter's name, where the keys have one, follows the method's own attribute, as in `ia3_l.default`.
    found = (re.search(rf"\.{model.base_model.prefix}\w*\.(?!weight$|bias$)([^.]+)", key) for key in own)
    names = {found_name[1] for found_name in found if found_name}
    if not names:
        return tensors | own
    segment = re.compile(rf"\.{re.escape(names.pop() if len(names) == 1 else stored.name)}(?=\.|$)")
    return tensors | {segment.sub("", key): tensor for key, tensor in own.items() if segment.search(key)}


def _model_tensors(stored: StoredAdapter, model: PeftModel) -> dict[str, Lazy]:
    """The model's own tensors that the base cannot supply: the trained copies, then the others to be saved."""
    match, copied, trained = stored.match, set(copied_names(model)), stored.held | stored.copies
    tensors = {root_of(model) + name: t for name, t in trained.items() if name in copied}
    originals = {
        name: stored.held[name] for name in stored.saved_with_adapter if name not in copied or name in stored.copies
    }
    base, keys = match.base_weights, frozen_keys(model)
    for name, tensor in with_aliases(originals, match.architecture.ties).items():
        # A head that is tied to a copied embedding keeps the original, which the base lacks if it was resized.
        is_needed = name in stored.saved_with_adapter or (name in base and base[name].shape != tensor.shape)
        if is_needed and name not in copied:
            tensors[keys[name]] = tensor
    return tensors


def _contradiction(stored: StoredAdapter, settings: LoraSettings, faults: str) -> ModelError:
    match, config = stored.match, settings.fields
    if not settings.is_whole_config:
        return ModelError(
            f"The adapter does not fit {match.architecture.class_name} from {match.base.name}: {faults}. "
            f"Pass the model that it was trained on as --base, or its --adapter-config.{may_need_newer('peft')}"
        )
    if settings.is_lora and stored.layers:
        ranks = sorted({rank_of(parts) for parts in stored.layers.values()})
        ends = sorted({plain_name(module).rpartition(".")[2] for module in stored.layers})
        targets = config.get("target_modules") or config.get("target_parameters") or []
        named = targets if isinstance(targets, str) else some(sorted(targets), 8)
        both = f"it has r={config.get('r')} on {named}, and the checkpoint has r={some(ranks)} on {some(ends, 8)}"
        if config.get("r") not in ranks or isinstance(targets, str) or sorted(targets) != ends:
            faults = f"{both}; {faults}"
    return ModelError(
        f"{settings.origin} does not work with the checkpoint: {faults}. "
        f"Pass the config of this run as --adapter-config, and check --base.{may_need_newer('peft')}"
    )


def _beside_model(match: ModelMatch) -> dict[str, Lazy]:
    root = match.prefix.removesuffix(PROMPT_PREFIX)
    return {key.removeprefix(root): tensor for key, tensor in match.outside.items() if key.startswith(root)}


def prompt_encoders(match: ModelMatch) -> dict[str, dict[str, Lazy]]:
    """The weights of each adapter's prompt encoder. Trainer saves none, but only the prompt that one gives."""
    encoders: dict[str, dict[str, Lazy]] = {}
    for key, tensor in _beside_model(match).items():
        if key.startswith("prompt_encoder."):
            _, adapter, name = key.split(".", 2)
            encoders.setdefault(adapter, {})[name] = tensor
    return encoders


def prompt_tensors(match: ModelMatch, name: str, config: Json, skipped: SkippedTensors) -> dict[str, Lazy]:
    """The prompt as PEFT's file holds it."""
    stored, encoders = _beside_model(match), prompt_encoders(match)
    if not encoders:
        return stored
    for other in encoders.keys() - {name}:
        skipped.add(encoders[other].values(), Skip(SkipReason.OTHER_ADAPTER, other))
    embeddings = [tensor for key, tensor in stored.items() if key.startswith("word_embeddings.")]
    skip_spares(embeddings, list(match.loaded.tensors.values()), skipped)
    weights = dict(encoders[name])
    tasks = {key: weights.pop(key) for key in list(weights) if key.startswith("prefix_task_")}
    if weights.keys() == {"embedding.weight"}:
        return {"prompt_embeddings": weights["embedding.weight"], **tasks}
    skipped.add(weights.values(), SkipReason.PROMPT_ENCODER)
    return {"prompt_embeddings": InMemory(encode_prompt(match.architecture.build(), config, weights))}
