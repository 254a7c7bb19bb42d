"""An adapter merged into the weights beneath it, as lazy tensors. PEFT's own layers supply the scales."""

from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, plain_name
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.peft.model import PeftModel, copied_names, takes_inputs_first, whole_state
from fsdp_convert.tensors.computed import LowRank, Rescaled
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.views import concat, narrow, permute, reshape, transpose

_CONVOLUTIONS = (lora.layer.Conv1d, lora.layer.Conv2d, lora.layer.Conv3d)
_ON_PARAMETERS = getattr(lora.layer, "ParamWrapper", ())  # since PEFT 0.17
_STREAMED = (lora.layer.Linear, lora.layer.Embedding, _ON_PARAMETERS, *_CONVOLUTIONS)


def why_not_streamed(model: PeftModel, config: Json) -> str | None:
    """What makes this more than the LoRA that the streaming merge knows, if anything."""
    if config.get("peft_type", "LORA") != "LORA":
        return str(config["peft_type"])
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer):
            variant = getattr(layer, "lora_variant", {}).get("default")  # PEFT 0.15 has only DoRA, and no variants
            if variant is not None and "default" not in layer.lora_magnitude_vector:  # which DoRA alone fills
                return type(variant).__name__
            if type(layer) not in _STREAMED or getattr(layer.get_base_layer(), "groups", 1) != 1:
                return f"LoRA on {type(layer.get_base_layer()).__name__}"
    return None


def merged_weights(model: PeftModel, frozen: dict[str, Lazy], saved: dict[str, Lazy]) -> dict[str, Lazy]:
    """`frozen` are the base model's weights by their names in memory, and `saved` those of the adapter's file."""
    state = whole_state(model, frozen, saved)
    weights = frozen | {name: saved[PEFT_PREFIX + name] for name in copied_names(model)}
    replaced: dict[tuple[Lazy, Lazy], Lazy] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        module = plain_name(path.removeprefix(PEFT_PREFIX))
        if isinstance(layer, lora.LoraLayer):
            _merge_layer(layer, f"{path}.", f"{module}.", state, weights)
        elif isinstance(layer, TrainableTokensLayer):
            name = f"{module.removesuffix('.token_adapter')}.weight"
            pair = (weights[name], state[f"{path}.trainable_tokens_delta.default"])
            if pair not in replaced:  # a tied head gets the very same tensor, and so stays tied
                replaced[pair] = _with_rows(*pair, layer.token_indices["default"])
            weights[name] = replaced[pair]
    return weights


def _with_rows(weight: Lazy, rows: Lazy, indices: list[int]) -> Lazy:
    pieces, at = [], 0
    for index, position in sorted({index: position for position, index in enumerate(indices)}.items()):
        pieces += [narrow(weight, 0, at, index - at), narrow(rows, 0, position, 1)]
        at = index + 1
    return concat([*pieces, narrow(weight, 0, at, weight.shape[0] - at)])


def expert_factors(down: Lazy, up: Lazy, experts: int) -> tuple[Lazy, Lazy]:
    """A and B with the experts first. In PEFT's form an expert has adjacent rows of A, and every E-th column of B."""
    rank = down.shape[0] // experts
    return reshape(down, (experts, rank, down.shape[1])), permute(reshape(up, (up.shape[0], rank, experts)), (2, 0, 1))


def _merge_layer(layer: Any, path: str, module: str, state: dict[str, Lazy], weights: dict[str, Lazy]) -> None:
    is_embedding = isinstance(layer, lora.layer.Embedding)
    keys = ("lora_embedding_{}.default" if is_embedding else "lora_{}.default.weight").format
    down, up, scale = state[path + keys("A")], state[path + keys("B")], layer.scaling["default"]
    name = module + getattr(layer, "parameter_name", "weight")
    weight, is_transposed = weights[name], is_embedding or getattr(layer, "fan_in_fan_out", False)
    shape = weight.shape
    if isinstance(layer, _ON_PARAMETERS) and len(shape) == 3:
        down, up = expert_factors(down, up, shape[0])
        is_transposed = takes_inputs_first(layer.get_base_layer())
    elif isinstance(layer, _CONVOLUTIONS):
        weight, down, up = (reshape(part, (part.shape[0], part.numel // part.shape[0])) for part in (weight, down, up))
    left, right = (transpose(down), transpose(up)) if is_transposed else (up, down)
    merged: Lazy = LowRank(weight, left, right, scale)
    if magnitudes := state.get(f"{path}lora_magnitude_vector.default.weight"):
        merged = Rescaled(merged, magnitudes, int(is_transposed))
    weights[name] = reshape(merged, shape)
    if shift := state.get(f"{path}lora_B.default.bias"):
        if (bias := weights.get(f"{module}bias")) is None:
            raise ModelError(f"The adapter adds a bias to {module[:-1]}, which has none to merge it into. Use --peft.")
        row = (1, bias.numel)
        weights[f"{module}bias"] = reshape(
            LowRank(reshape(bias, row), InMemory(torch.ones(1, 1)), reshape(shift, row), scale), bias.shape
        )


def weights_after_peft_merge(model: PeftModel, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """PEFT's own merge of a live float32 model, labelled with the dtypes that were stored."""
    try:
        state = model.merge_and_unload().state_dict()
    except Exception as error:
        raise ModelError(f"PEFT cannot merge this adapter ({error}). Use --peft to keep it as an adapter.") from error
    return {name: InMemory(value, stored[name].dtype if name in stored else None) for name, value in state.items()}
