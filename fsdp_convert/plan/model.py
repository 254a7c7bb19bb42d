"""The plans that write a `save_pretrained` folder: of a whole model, or of an adapter."""

import re

import torch

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.libraries.transformers.config import config_dtype, final_config
from fsdp_convert.libraries.transformers.conversions import name_for_disk
from fsdp_convert.libraries.transformers.ties import alias_groups, with_aliases
from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.dtypes import cast_all, output_dtype
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.plan.safetensors_sink import safetensors_sink, sharded_sinks
from fsdp_convert.plan.side_files import json_bytes, model_files, tokenizer_files
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import is_lossy
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype

_BEYOND_VLLM = ("use_dora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern", "lora_bias")


def cast_weights(skeleton: Skeleton, choice: str) -> dict[str, Lazy]:
    """The model's tensors in their output dtypes. Tied names still share one object."""
    model = skeleton.model
    base = with_aliases(skeleton.from_base.tensors, alias_groups(model))
    usual = main_dtype(base.values()) or (None if skeleton.base.is_own_config else config_dtype(skeleton.base.config))
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    results: dict[Lazy, Lazy] = {}
    for name, tensor in skeleton.weights.items():
        like = base[name].dtype if name in base else usual if name in parameters else None
        dtype = output_dtype(tensor.dtype, choice, like)
        if (choice != "auto" or name not in base) and _stays_float32(model, name, dtype):
            dtype = tensor.dtype
        results.setdefault(tensor, cast(tensor, dtype))
    return {name: results[tensor] for name, tensor in skeleton.weights.items()}


def _stays_float32(model: torch.nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether `from_pretrained` would widen it again, because the model cannot bear its rounding."""
    patterns = model._get_dtype_plan(dtype)  # type: ignore[operator]
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _without_aliases(skeleton: Skeleton, weights: dict[str, Lazy]) -> dict[str, Lazy]:
    """Each tied tensor under the names that the base stores it under, or else once."""
    dropped = set(skeleton.model._keys_to_ignore_on_save or ()) - skeleton.from_base.tensors.keys()
    for group in alias_groups(skeleton.model, skeleton.blueprint.config):
        if len({weights.get(name) for name in group}) == 1:
            kept = [name for name in group if name in skeleton.from_base.tensors] or group[:1]
            dropped |= set(group) - set(kept)
    return {name: weights[name] for name in skeleton.model.state_dict() if name in weights and name not in dropped}


def extra_sinks(skeleton: Skeleton) -> list[Sink]:
    """In a folder of their own, because some loaders read every safetensors file beside the config."""
    files: dict[str, dict[str, Lazy]] = {}
    for name, tensor in skeleton.extras.items():
        files.setdefault(re.sub(r"[^\w-]", "_", name.partition(".")[0])[:100] or "_", {})[name] = tensor
    return [safetensors_sink(f"extra/{stem}.safetensors", tensors) for stem, tensors in files.items()]


def loading_line(skeleton: Skeleton, source: str, more: str = "") -> str:
    blueprint = skeleton.blueprint
    remote = [auto for auto, reference in blueprint.auto_map.items() if reference.endswith(f".{blueprint.class_name}")]
    loader, trust = (remote[0], ", trust_remote_code=True") if remote else (blueprint.class_name, "")
    return f"model = transformers.{loader}.from_pretrained({source}{more}{trust})"


def plan_model(checkpoint: Checkpoint, skeleton: Skeleton, options: ConvertOptions, notes: Notes) -> Plan:
    weights, model = cast_weights(skeleton, options.dtype), skeleton.model
    kept = _without_aliases(skeleton, weights)
    named = name_for_disk(model, kept, skeleton.from_base)
    buffers = {kept[name] for name, _ in model.named_buffers(remove_duplicate=False) if name in kept}
    parameters = set(named.values()) - buffers
    for name, tensor in skeleton.carried.items():
        named[name] = cast(tensor, output_dtype(tensor.dtype, options.dtype, skeleton.base.tensors[name].dtype))
    sinks, index = sharded_sinks(named, options.shard_bytes(), parameters)
    dtype = main_dtype(kept.values())
    files = model_files(skeleton, checkpoint, options.tokenizer, notes)
    files |= {**index, "config.json": json_bytes(final_config(skeleton.blueprint, dtype))}
    is_rounded = any(is_lossy(skeleton.weights[name].dtype, tensor.dtype) for name, tensor in kept.items())
    return Plan("model", (*sinks, *extra_sinks(skeleton)), files, skeleton.unused, dtype, is_rounded)


def base_loading_lines(skeleton: Skeleton, more: str = "") -> list[str]:
    """Python that rebuilds the model as it was when the adapter was added."""
    config, name = skeleton.model.config, skeleton.blueprint.class_name
    labels = f", num_labels={config.num_labels}" if name.endswith("Classification") else ""
    lines = [loading_line(skeleton, repr(skeleton.base.name), labels + more)]
    resize = f"model.resize_token_embeddings({getattr(config.get_text_config(), 'vocab_size', None)})"
    return [*lines, resize] if skeleton.is_resized else lines


def adapter_files(skeleton: Skeleton, tensors: dict[str, Lazy]) -> tuple[Sink, dict[str, bytes]]:
    assert skeleton.adapter is not None
    sink = safetensors_sink("adapter_model.safetensors", dict(sorted(tensors.items())), set(tensors.values()))
    return sink, {"adapter_config.json": json_bytes(dict(sorted(skeleton.adapter.config.items())))}


def plan_adapter(checkpoint: Checkpoint, skeleton: Skeleton, options: ConvertOptions, notes: Notes) -> Plan:
    assert skeleton.adapter is not None
    stored, config = skeleton.adapter.tensors, skeleton.adapter.config
    tensors = cast_all(stored, options.dtype)
    sink, files = adapter_files(skeleton, tensors)
    files |= tokenizer_files(skeleton, checkpoint, options.tokenizer, notes, from_base=False)
    features = [field for field in _BEYOND_VLLM if config.get(field)]
    if features or config.get("peft_type", "LORA") != "LORA" or any("lora_" not in name for name in tensors):
        notes.add(
            "note",
            f"vLLM serves only plain LoRA, and this has {', '.join(features) or 'more'}: --merge serves anywhere",
        )
    is_rounded = any(is_lossy(stored[name].dtype, tensor.dtype) for name, tensor in tensors.items())
    usage = [*base_loading_lines(skeleton), "model = peft.PeftModel.from_pretrained(model, {output})"]
    sinks = (sink, *extra_sinks(skeleton))
    return Plan("adapter", sinks, files, skeleton.unused, main_dtype(tensors.values()), is_rounded, usage)
