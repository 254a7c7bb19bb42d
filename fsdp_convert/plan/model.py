"""The plans that write a folder for a library's loader: of a whole model, or of an adapter."""

from fsdp_convert.checkpoint.fates import Fates, Reason
from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.dtypes import cast_all, cast_weights, output_dtype
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.plan.safetensors_sink import safetensors_sink, sharded_sinks
from fsdp_convert.plan.side_files import json_bytes, model_files, tokenizer_files
from fsdp_convert.plan.usage import adapter_lines, model_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import HALVES, is_lossy
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype

_BEYOND_VLLM = ("use_dora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern", "lora_bias")


def make_plan(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    """Give each output tensor its dtype, name, file and offset. No weights are read."""
    return _plan_adapter(skeleton, options) if skeleton.adapter else _plan_model(skeleton, options)


def _without_aliases(skeleton: Skeleton, weights: dict[str, Lazy]) -> dict[str, Lazy]:
    """Each tied tensor under the names that the base stores it under, or else once."""
    architecture, in_base = skeleton.architecture, skeleton.from_base.tensors
    dropped = architecture.never_saved - in_base.keys()
    for group in architecture.ties:
        if len({weights.get(name) for name in group}) == 1:
            dropped |= set(group) - set([name for name in group if name in in_base] or group[:1])
    return {name: weights[name] for name in architecture.shapes if name in weights and name not in dropped}


def extra_sinks(skeleton: Skeleton) -> list[Sink]:
    return [safetensors_sink(path, tensors) for path, tensors in skeleton.extras.files.items()]


def _plan_model(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    architecture, weights, fates = skeleton.architecture, cast_weights(skeleton, options.dtype), Fates(skeleton.fates)
    kept = _without_aliases(skeleton, weights)
    fates.add((weights[name] for name in architecture.never_saved & weights.keys()), Reason.COMPUTED)
    named = architecture.name_for_disk(kept, skeleton.from_base)
    parameters = set(named.values()) - {kept[name] for name in architecture.buffers & kept.keys()}
    for name, tensor in skeleton.carried.items():
        named[name] = cast(tensor, output_dtype(tensor.dtype, options.dtype, skeleton.base.tensors[name].dtype))
    sinks, index = sharded_sinks(named, architecture.weights_stem, options.shard_bytes(), parameters)
    dtype = main_dtype(kept.values())
    files = model_files(skeleton, options.tokenizer, dtype) | index
    is_rounded = any(is_lossy(skeleton.weights[name].dtype, tensor.dtype) for name, tensor in kept.items())
    if skeleton.unmerged and dtype in HALVES and not is_rounded:
        skeleton.notes.add("note", "the merge is rounded to 16 bits (--dtype float32 is exact)")
    kind = "model" if architecture.library else "raw"
    return Plan(
        kind, skeleton, (*sinks, *extra_sinks(skeleton)), files, fates, dtype, is_rounded, model_lines(skeleton)
    )


def adapter_files(skeleton: Skeleton, tensors: dict[str, Lazy]) -> tuple[Sink, dict[str, bytes]]:
    assert skeleton.adapter is not None
    sink = safetensors_sink("adapter_model.safetensors", dict(sorted(tensors.items())), set(tensors.values()))
    return sink, {"adapter_config.json": json_bytes(dict(sorted(skeleton.adapter.config.items())))}


def _plan_adapter(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    assert skeleton.adapter is not None
    stored, config = skeleton.adapter.tensors, skeleton.adapter.config
    tensors = cast_all(stored, options.dtype)
    sink, files = adapter_files(skeleton, tensors)
    files |= tokenizer_files(skeleton, options.tokenizer, from_base=False)
    features = [field for field in _BEYOND_VLLM if config.get(field)]
    if features or config.get("peft_type", "LORA") != "LORA" or any("lora_" not in name for name in tensors):
        skeleton.notes.add(
            "note",
            f"vLLM serves only plain LoRA, and this has {', '.join(features) or 'more'}: --merge serves anywhere",
        )
    is_rounded = any(is_lossy(stored[name].dtype, tensor.dtype) for name, tensor in tensors.items())
    sinks, dtype = (sink, *extra_sinks(skeleton)), main_dtype(tensors.values())
    return Plan("adapter", skeleton, sinks, files, skeleton.fates, dtype, is_rounded, adapter_lines(skeleton))
