"""The plan that writes a model or an adapter, in the form that its library loads."""

import torch

from fsdp_convert.checkpoint.adapters import DIFFUSERS_LORA, PEFT_CONFIG, PEFT_WEIGHTS, as_diffusers_lora
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.copying import json_bytes
from fsdp_convert.plan.plan import Plan, TensorFile
from fsdp_convert.plan.safetensors_layout import extra_files, safetensors_file, sharded_files
from fsdp_convert.plan.side_files import model_files
from fsdp_convert.plan.tokenizer import TokenizerChoice
from fsdp_convert.plan.usage import adapter_lines, model_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import FLOATS, HALVES, is_lossy, named_float
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype

_BEYOND_VLLM = ("use_dora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern", "lora_bias")


def make_plan(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    """Give each output tensor its dtype, name, file and offset. No weights are read."""
    return _plan_adapter(skeleton, options) if skeleton.adapter else _plan_model(skeleton, options)


def _without_aliases(skeleton: Skeleton, weights: dict[str, Lazy]) -> dict[str, Lazy]:
    """Each tied tensor under the names that the base stores it under, or else once."""
    architecture, in_base = skeleton.architecture, skeleton.from_base.tensors
    dropped: set[str] = set()
    for group in architecture.ties:
        if len({weights.get(name) for name in group}) == 1:
            dropped |= set(group) - set([name for name in group if name in in_base] or group[:1])
    return {name: weights[name] for name in architecture.shapes if name in weights and name not in dropped}


def _plan_model(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    architecture, weights = skeleton.architecture, cast_weights(skeleton, options.dtype)
    kept = _without_aliases(skeleton, weights)
    named = architecture.name_for_disk(kept, skeleton.from_base)
    parameters = set(named.values()) - {kept[name] for name in architecture.buffers & kept.keys()}
    for name, tensor in skeleton.passthrough.items():
        named[name] = cast(tensor, output_dtype(tensor.dtype, options.dtype, skeleton.from_base.unmatched[name].dtype))
    tensor_files, index = sharded_files(named, architecture.weights_stem, options.shard_bytes(), parameters)
    dtype = main_dtype(kept.values())
    files = model_files(skeleton, options.tokenizer, dtype) | index
    is_rounded = any(is_lossy(skeleton.weights[name].dtype, tensor.dtype) for name, tensor in kept.items())
    if skeleton.unmerged and dtype in HALVES and not is_rounded:
        skeleton.notes.add("note", "merge-rounded", "the merge is rounded to 16 bits (--dtype float32 is exact)")
    kind = "raw" if skeleton.is_raw else "model"
    return Plan(
        kind,
        skeleton,
        (*tensor_files, *extra_files(skeleton.extras.files)),
        files,
        skeleton.skipped,
        dtype,
        is_rounded,
        model_lines(skeleton),
    )


def _plan_adapter(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    assert skeleton.adapter is not None
    architecture, stored = skeleton.architecture, skeleton.adapter.tensors
    tensors = cast_all(stored, options.dtype)
    files: dict[str, bytes] = {}
    if architecture.has_diffusers_lora:
        tensor_file = _diffusers_file(skeleton, tensors)
    else:
        tensor_file, files = peft_files(skeleton, tensors)
        if chain := architecture.chain:  # it is loaded from the adapter's folder alone, tokenizer and all
            files |= {path: json_bytes(document) for path, document in chain.files.items()}
        files |= TokenizerChoice(skeleton, options.tokenizer).choose(from_base=bool(chain)).files
        _note_serving(skeleton)
        _note_padding(skeleton)
    is_rounded = any(is_lossy(stored[name].dtype, tensor.dtype) for name, tensor in tensors.items())
    tensor_files, dtype = (tensor_file, *extra_files(skeleton.extras.files)), main_dtype(tensors.values())
    return Plan("adapter", skeleton, tensor_files, files, skeleton.skipped, dtype, is_rounded, adapter_lines(skeleton))


def peft_files(skeleton: Skeleton, tensors: dict[str, Lazy]) -> tuple[TensorFile, dict[str, bytes]]:
    assert skeleton.adapter is not None
    tensor_file = safetensors_file(PEFT_WEIGHTS, dict(sorted(tensors.items())), set(tensors.values()))
    return tensor_file, {PEFT_CONFIG: json_bytes(dict(sorted(skeleton.adapter.config.items())))}


def _diffusers_file(skeleton: Skeleton, tensors: dict[str, Lazy]) -> TensorFile:
    assert skeleton.adapter is not None
    part = skeleton.architecture.lora_prefix
    named, metadata = as_diffusers_lora(skeleton.adapter.config, dict(sorted(tensors.items())), part)
    if part and (others := [name for name in named if "lora_" not in name]):
        skeleton.notes.add(
            "warning",
            "more-than-lora",
            f"the adapter holds more than LoRA ({others[0]}), which a pipeline's load_lora_weights may refuse or skip. "
            "--merge keeps all of it",
        )
    return safetensors_file(DIFFUSERS_LORA, named, set(named.values()), metadata)


def _note_padding(skeleton: Skeleton) -> None:
    """An adapter has no model config in which the padding could be recorded."""
    architecture = skeleton.architecture
    if architecture.task_type != "SEQ_CLS":
        return
    if getattr(architecture.as_base(skeleton.base.plain_config).text_settings, "pad_token_id", None) is None:
        used = getattr(architecture.text_settings, "pad_token_id", None)
        skeleton.notes.add(
            "note",
            "no-pad-token",
            "the base's config has no pad_token_id, which a classifier needs for batches: after loading, set "
            f"model.config.pad_token_id to {'the id that training padded with' if used is None else used}",
        )


def _note_serving(skeleton: Skeleton) -> None:
    assert skeleton.adapter is not None
    config = skeleton.adapter.config
    features = [field for field in _BEYOND_VLLM if config.get(field)]
    is_more = config.get("peft_type", "LORA") != "LORA" or any("lora_" not in name for name in skeleton.adapter.tensors)
    if (features or is_more) and not skeleton.adapter.is_prompt:
        skeleton.notes.add(
            "note",
            "vllm-unsupported",
            f"vLLM serves only plain LoRA, and this has {', '.join(features) or 'more'}: --merge serves anywhere",
        )


def output_dtype(stored: torch.dtype, choice: str, base: torch.dtype | None) -> torch.dtype:
    """`auto` only narrows master weights: it never widens, and never swaps one 16-bit type for the other."""
    if stored not in FLOATS or choice == "keep":
        return stored
    if choice == "auto":
        return base if base is not None and base in HALVES and stored not in HALVES else stored
    return named_float(choice) or stored


def _named_dtype(config: Json) -> torch.dtype | None:
    levels = [config, config.get("text_config") or {}]
    found = (named_float(level.get(key)) for level in levels for key in ("dtype", "torch_dtype"))
    return next(filter(None, found), None)


def cast_weights(skeleton: Skeleton, choice: str) -> dict[str, Lazy]:
    """The model's tensors in their output dtypes. Tied names still share one object."""
    architecture = skeleton.architecture
    base = with_aliases(skeleton.from_base.tensors, architecture.declared_ties)
    usual = main_dtype(base.values()) or main_dtype(skeleton.base.weights.unquantised.values())
    if usual is None and not skeleton.base.is_own_config:
        usual = _named_dtype(architecture.as_base(skeleton.base.config).config)
    results: dict[Lazy, Lazy] = {}
    for name, tensor in skeleton.weights.items():
        like = base[name].dtype if name in base else usual if name in architecture.parameters else None
        dtype = output_dtype(tensor.dtype, choice, like)
        if (choice != "auto" or name not in base) and architecture.stays_float32(name, dtype):
            dtype = tensor.dtype
        results.setdefault(tensor, cast(tensor, dtype))
    return {name: results[tensor] for name, tensor in skeleton.weights.items()}


def cast_all(tensors: dict[str, Lazy], choice: str) -> dict[str, Lazy]:
    """For tensors that have no counterpart in a base."""
    return {name: cast(tensor, output_dtype(tensor.dtype, choice, None)) for name, tensor in tensors.items()}
