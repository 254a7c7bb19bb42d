"""Where two configs differ in what the model computes."""

import re
from collections.abc import Iterator
from typing import Any

from fsdp_convert.libraries.architecture import Json

Difference = tuple[tuple[str, ...], Any, Any]  # a field's path, its old value and its new one

# Loaders and training scripts set these for their own purposes.
_INCIDENTAL = re.compile(
    r"_.*|(torch_)?dtype|transformers_version|architectures|auto_map|use_cache|gradient_checkpointing|return_dict"
    r"|quantization_config|output_(router_logits|attentions|hidden_states)|attn_implementation"
)
# A conversion keeps these, but they affect only training or generation. A tie that matters shows in the tensors.
_NOT_COMPUTED_WITH = re.compile(
    r".*(dropout|pdrop|layerdrop|loss_coef)\w*|(pad|bos|eos)_token_id|initializer_range|problem_type|label2id"
    r"|tie_word_embeddings"
)
_SCALE_FIELDS = ("lora_alpha", "use_rslora", "alpha_pattern")


def is_incidental(field: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(field))


def differences(old: Json, new: Json, path: tuple[str, ...] = (), *, deep: bool = False) -> Iterator[Difference]:
    """Both should be parsed configs, so that defaults and older spellings do not count.

    A nested config is compared field by field. Any other dict counts as one value, unless `deep`.
    """
    for key, value in new.items():
        if isinstance(value, dict) and (deep or "model_type" in value) and isinstance(old.get(key), dict):
            yield from differences(old[key], value, (*path, key), deep=deep)
        elif not is_incidental(str(key)) and old.get(key) != value:
            yield (*path, key), old.get(key), value


def model_differences(old: Json, new: Json) -> dict[str, tuple[Any, Any]]:
    """The fields that make the same weights another model, each with both values. Unnamed labels do not count."""
    return {
        ".".join(map(str, path)): (before, after)
        for path, before, after in differences(old, new, deep=True)
        if not any(_NOT_COMPUTED_WITH.fullmatch(str(key)) for key in path) and after != f"LABEL_{path[-1]}"
    }


def scale_changes(old: Json, new: Json) -> dict[str, tuple[object, object]]:
    """The fields in which two adapter configs give the same factors another strength, each with both values."""
    values = {name: (old.get(name), new.get(name)) for name in _SCALE_FIELDS}
    return {name: (before, after) for name, (before, after) in values.items() if (before or None) != (after or None)}


def brief(value: Any) -> str:
    return text if len(text := str(value)) <= 80 else f"{text[:77]}..."
