"""The notes on what servers cannot take of an adapter."""

import re

from fsdp_convert.messages import some
from fsdp_convert.skeleton.lora.adapter import Adapter
from fsdp_convert.skeleton.skeleton import Skeleton

# These follow vLLM's `lora/peft_helper.py`.
_REFUSED_FIELDS = ("use_dora", "lora_bias", "alora_invocation_tokens", "use_bdlora", "use_qalora")
_SERVED_INITIALISERS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_SERVED_COPIES = {"classifier", "score"}
_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")
_SKIPPED = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")  # it takes the base's instead


def note_serving(skeleton: Skeleton) -> None:
    adapter = skeleton.adapter
    assert adapter is not None
    if not adapter.is_prompt and (features := _beyond_vllm(adapter, skeleton)):
        is_mergeable = "alora_invocation_tokens" not in features  # aLoRA acts only on the tokens after those
        advice = ": --merge serves anywhere" if is_mergeable else ""
        skeleton.notes.add("note", "vllm-unsupported", f"vLLM does not serve {', '.join(features)}{advice}")
    # transformers joins more than two tensors only where the base's files have a module for each expert.
    has_modules = any(len(keys) > 2 for keys in skeleton.from_base.converted_from.values())
    if has_modules and adapter.is_on_fused_experts:
        skeleton.notes.add(
            "note",
            "experts-fused",
            "servers with a module for each expert drop LoRA on fused experts; --split-experts writes it for them",
        )


def _beyond_vllm(adapter: Adapter, skeleton: Skeleton) -> list[str]:
    config = adapter.config
    if (method := config.get("peft_type", "LORA")) != "LORA":
        return [str(method)]
    features = [field for field in _REFUSED_FIELDS if config.get(field)]
    if skeleton.base_adapter:
        features.append("an adapter as the base")
    if config.get("bias", "none") != "none":
        features.append("trained biases")
    # PEFT lists `pre_classifier` for every classifier, although few have one.
    if copies := set(config.get("modules_to_save") or ()) - _SERVED_COPIES - {"pre_classifier"}:
        features.append(f"{some(sorted(copies), 2)} in modules_to_save")
    if isinstance(start := config.get("init_lora_weights"), str) and start.lower() not in _SERVED_INITIALISERS:
        features.append(f"the initialiser {start}")
    others = [key for key in adapter.tensors if not _FACTOR.search(key) and _SERVED_COPIES.isdisjoint(key.split("."))]
    return features or [key for key in others if skeleton.is_resized or not key.endswith(_SKIPPED)][:1]
