"""PEFT's model around a skeleton, and the tensors that PEFT would load into it."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import peft
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, PROMPT_PREFIX, plain_name
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.building import quietly
from fsdp_convert.libraries.releases import installed, needs_newer, release_of
from fsdp_convert.libraries.state import KeyMatch, shapes_of
from fsdp_convert.messages import cause, some
from fsdp_convert.tensors.lazy import Cast, Lazy
from fsdp_convert.tensors.proxy import trace
from fsdp_convert.tensors.views import concat, narrow

PeftModel = Any  # PEFT is not typed
_NEVER_SAVED = {"trainable_tokens_original", "ranknum"}  # PEFT makes these when it adds the adapter
# Features whose fields are not named like the others, `use_x` or `x_config`.
_FEATURES = {"target_parameters", "alora_invocation_tokens", "ensure_weight_tying"}
_EXPERTS_TURNED = (0, 19)  # since then, PEFT reads fused experts as [experts, out, in] unless they say otherwise
_ATTENTION_RESCALED = (0, 22)  # until then, PEFT applied the LoRA on MultiheadAttention's `out_proj` twice


class PeftError(ModelError):
    """PEFT's refusal of a config or of its tensors."""

    @property
    def fault(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.fault}. Check --base and --adapter-config."


def _split_fields(document: Json) -> tuple[Any, Json, Json]:
    """The config's class, the fields that it knows, and the others."""
    method = str(document.get("peft_type", "LORA"))
    if method not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise needs_newer("peft", f"The adapter's config has the unknown peft_type {method!r}")
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    names = {field.name for field in dataclasses.fields(config_class) if field.init}
    known = {key: value for key, value in document.items() if key in names}
    return config_class, known, {key: value for key, value in document.items() if key not in names}


def refuse_unknown_variants(document: Json) -> None:
    """Raise for features that are switched on, and that the installed PEFT would ignore."""
    others = (key for key, value in _split_fields(document)[2].items() if value)
    if unknown := [key for key in others if key.startswith("use_") or key.endswith("_config") or key in _FEATURES]:
        raise needs_newer("peft", f"The adapter's config sets {some(unknown)}, which the installed PEFT does not know")


def takes_inputs_first(experts: torch.nn.Module) -> bool:
    """Whether PEFT reads this module's fused weights as [experts, in, out]."""
    return installed("peft") < _EXPERTS_TURNED or getattr(experts, "is_transposed", False)


def _refuse_newer_arithmetic(model: PeftModel, document: Json) -> None:
    """A later PEFT gives some tensors another meaning under the same names, and often in the same shapes."""
    saved_by = release_of(document.get("peft_version"))
    for layer in (layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)):
        inner = layer.get_base_layer()
        is_turned = getattr(layer, "num_experts", 1) > 1 and not getattr(inner, "is_transposed", False)
        is_rescaled = isinstance(inner, torch.nn.MultiheadAttention)
        since = _EXPERTS_TURNED if is_turned else _ATTENTION_RESCALED if is_rescaled else ()
        if installed("peft") < since <= saved_by:
            raise needs_newer(
                "peft",
                f"PEFT {document['peft_version']} saved the adapter, and adapts {type(inner).__name__} in a new way",
            )


def parse_config(document: Json) -> Any:
    """As `from_pretrained` does, which allows for the ways in which older versions computed."""
    config_class, known, _ = _split_fields(document)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = config_class(**config_class.check_kwargs(**known))
    except Exception as error:
        raise PeftError(f"PEFT rejects the adapter's config ({cause(error)})") from error
    config._peft_version_missing = "peft_version" not in document  # as `from_pretrained` marks it
    return config


def wrap(
    model: torch.nn.Module,
    document: Json,
    name: str = "default",
    *,
    real: bool = False,
    initialise: bool = False,
    with_encoder: bool = False,
) -> PeftModel:
    """Add the adapter, on the meta device unless `real`. Only if `initialise` may its initialiser change the base."""
    if not initialise and "init_lora_weights" in document:
        document = document | {"init_lora_weights": True}
    config = parse_config(copy.deepcopy(document) | {"inference_mode": False})
    if config.is_prompt_learning:
        config.inference_mode = not with_encoder  # the saved prompt is its encoder's output
        if hasattr(config, "prompt_tuning_init"):
            config.prompt_tuning_init = "RANDOM"  # starting from a text would fetch a tokenizer
    try:
        with warnings.catch_warnings(), quietly():
            warnings.simplefilter("ignore")
            wrapped = peft.get_peft_model(model, config, name, low_cpu_mem_usage=not real).eval()
    except Exception as error:
        raise PeftError(f"PEFT cannot add this adapter to {type(model).__name__} ({cause(error)})") from error
    _refuse_newer_arithmetic(wrapped, document)
    return wrapped


def attach(model: torch.nn.Module, document: Json, saved: dict[str, Lazy], initialise: bool) -> PeftModel:
    """Add an adapter to a live model, and load it."""
    wrapped = wrap(model, document, real=True, initialise=initialise)
    peft.set_peft_model_state_dict(wrapped, {key: tensor.read() for key, tensor in saved.items()})
    for tensor in saved.values():
        tensor.release_all()
    return wrapped


@contextmanager
def _intercepted_load(module: Any) -> Iterator[dict[str, torch.Tensor]]:
    """For a while, this one module's `load_state_dict` only collects what it is given."""
    caught: dict[str, torch.Tensor] = {}
    module.load_state_dict = lambda tensors, **_: caught.update(tensors)
    try:
        yield caught
    finally:
        del module.load_state_dict


def load_adapter(model: PeftModel, saved: dict[str, Lazy]) -> KeyMatch:
    """Run PEFT's own loader on proxies, and match what it hands to `load_state_dict` to the model."""
    name, state = model.active_adapter, model.state_dict(keep_vars=True)

    def catch(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with ExitStack() as stack:
            caught = stack.enter_context(_intercepted_load(model))
            if not model.active_peft_config.is_prompt_learning:
                peft.set_peft_model_state_dict(model, tensors, name)
                return caught
            key = f"prompt_encoder.{name}.embedding"
            prompt = stack.enter_context(_intercepted_load(model.get_submodule(key)))
            peft.set_peft_model_state_dict(model, tensors, name)
        caught.pop("prompt_embeddings", None)
        return caught | {f"{key}.weight": prompt["weight"]}

    try:
        loaded = trace(catch, saved)
    except KeyError as error:
        return KeyMatch({}, {str(error.args[0]): ()})
    except Exception as error:
        raise PeftError(f"PEFT cannot load this adapter ({cause(error)})") from error
    by_identity = {id(state[key]): tensor for key, tensor in loaded.items() if key in state}
    own = [key for key in state if name in key.split(".") and not _NEVER_SAVED & set(key.split("."))]
    loaded |= {key: by_identity[id(state[key])] for key in own if key not in loaded and id(state[key]) in by_identity}
    deferred = _deferred_prefixes(model)
    ignored = {key for key in loaded if key.startswith(deferred)}
    return KeyMatch(loaded, shapes_of(model), optional=state.keys() - own, ignored=ignored)


def _deferred_prefixes(model: PeftModel) -> tuple[str, ...]:
    """Those of the tensors that a variant declares for its layer, but does not create on the meta device."""
    return tuple(
        f"{path}.{attribute}."
        for path, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
        for attribute in set(layer.adapter_layer_names) - set(type(layer).adapter_layer_names)
        if not getattr(layer, attribute)
    )


def root_of(model: PeftModel) -> str:
    """The prefix that PEFT puts before the base model's names."""
    return PROMPT_PREFIX if model.active_peft_config.is_prompt_learning else PEFT_PREFIX


def encode_prompt(model: torch.nn.Module, document: Json, stored: dict[str, Lazy]) -> torch.Tensor:
    """The prompt that an encoder with these weights gives, which is all that PEFT saves of it."""
    wrapped = wrap(model, document, with_encoder=True)
    encoder = wrapped.prompt_encoder["default"].to_empty(device="cpu").float()
    try:
        encoder.load_state_dict({name: tensor.read(dtype=torch.float32) for name, tensor in stored.items()})
    except RuntimeError as error:
        raise PeftError(f"The prompt's encoder does not fit its config ({cause(error)})") from error
    for tensor in stored.values():
        tensor.release_all()
    with torch.no_grad():
        prompt: torch.Tensor = wrapped.get_prompt_embedding_to_save("default")
    return prompt


def frozen_keys(model: PeftModel) -> dict[str, str]:
    """For each tensor of the base model, its name under PEFT."""
    own, root = model.active_adapter, root_of(model)
    keys = (key for key in model.state_dict() if key.startswith(root) and own not in key.split("."))
    return {plain_name(key.removeprefix(root)): key for key in keys}


def copied_names(model: PeftModel) -> list[str]:
    """The tensors of the base model that `modules_to_save` replaces."""
    marker = f".modules_to_save.{model.active_adapter}."
    keys = (key.removeprefix(root_of(model)) for key in model.state_dict() if marker in key)
    return [plain_name(key.replace(marker, ".")) for key in keys]


def tied_token_modules(model: PeftModel) -> set[str]:
    """The heads that share an embedding's trainable tokens. An adapter's file does not repeat those."""
    return {
        name.removeprefix(PEFT_PREFIX).removesuffix(".token_adapter")
        for name, module in model.named_modules(remove_duplicate=False)
        if getattr(module, "tied_adapter", None) is not None
    }


def untrained_token_rows(model: PeftModel, weights: dict[str, Lazy]) -> list[Lazy]:
    """The rows of the frozen weights that each layer's trainable tokens replace."""
    rows = []
    for path, layer in model.named_modules():
        name = f"{path.removeprefix(PEFT_PREFIX).removesuffix('.token_adapter')}.weight"
        if isinstance(layer, TrainableTokensLayer) and name in weights:
            rows.append(concat([narrow(weights[name], 0, index, 1) for index in layer.token_indices["default"]]))
    return rows


def whole_state(model: PeftModel, weights: dict[str, Lazy], saved: dict[str, Lazy]) -> dict[str, Lazy]:
    """The frozen weights and the adapter, by PEFT's names in memory."""
    keys = frozen_keys(model)
    state = {key: weights[name] for name, key in keys.items() if name in weights}
    for name in copied_names(model):  # an original that nothing holds, such as a new head's, is never run
        if keys[name] not in state:
            copied = saved[root_of(model) + name]
            state[keys[name]] = Cast(copied, copied.dtype)  # a node of its own, so that the two are not tied
    return state | load_adapter(model, saved).tensors
