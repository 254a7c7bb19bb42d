"""The plan that writes an adapter, in the form that the model's library loads."""

from fsdp_convert.checkpoint.adapter_files import DIFFUSERS_LORA, PEFT_CONFIG, PEFT_WEIGHTS, as_diffusers_lora
from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.dtypes import cast_all
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.plan.safetensors_sink import extra_sinks, safetensors_sink
from fsdp_convert.plan.side_files import TokenizerChoice, json_bytes
from fsdp_convert.plan.usage import adapter_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import is_lossy
from fsdp_convert.tensors.lazy import Lazy, main_dtype

_BEYOND_VLLM = ("use_dora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern", "lora_bias")


def plan_adapter(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    assert skeleton.adapter is not None
    architecture, stored = skeleton.architecture, skeleton.adapter.tensors
    tensors = cast_all(stored, options.dtype)
    files: dict[str, bytes] = {}
    if architecture.has_diffusers_lora:
        sink = _diffusers_file(skeleton, tensors)
    else:
        sink, files = peft_files(skeleton, tensors)
        if chain := architecture.chain:  # it is loaded from the adapter's folder alone, tokenizer and all
            files |= {path: json_bytes(document) for path, document in chain.files.items()}
        files |= TokenizerChoice(skeleton, options.tokenizer).choose(from_base=bool(chain)).files
        _note_serving(skeleton)
        _note_padding(skeleton)
    is_rounded = any(is_lossy(stored[name].dtype, tensor.dtype) for name, tensor in tensors.items())
    sinks, dtype = (sink, *extra_sinks(skeleton.extras.files)), main_dtype(tensors.values())
    return Plan("adapter", skeleton, sinks, files, skeleton.fates, dtype, is_rounded, adapter_lines(skeleton))


def peft_files(skeleton: Skeleton, tensors: dict[str, Lazy]) -> tuple[Sink, dict[str, bytes]]:
    assert skeleton.adapter is not None
    sink = safetensors_sink(PEFT_WEIGHTS, dict(sorted(tensors.items())), set(tensors.values()))
    return sink, {PEFT_CONFIG: json_bytes(dict(sorted(skeleton.adapter.config.items())))}


def _diffusers_file(skeleton: Skeleton, tensors: dict[str, Lazy]) -> Sink:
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
    return safetensors_sink(DIFFUSERS_LORA, named, set(named.values()), metadata)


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
