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


def differences(old: Json, new: Json, path: tuple[str, ...] = (), *, deep: bool = False) -> Iterator[Difference]:
    """Both should be parsed configs, so that defaults and older spellings do not count.

    A nested config is compared field by field. Any other dict counts as one value, unless `deep`.
    """
    for key, value in new.items():
        if isinstance(value, dict) and (deep or "model_type" in value) and isinstance(old.get(key), dict):
            yield from differences(old[key], value, (*path, key), deep=deep)
        elif not _INCIDENTAL.fullmatch(str(key)) and old.get(key) != value:
            yield (*path, key), old.get(key), value


def brief(value: Any) -> str:
    return text if len(text := str(value)) <= 80 else f"{text[:77]}..."
