"""Which tensors a transformers model ties, and when its config can untie them."""

import inspect
from typing import Any

from fsdp_convert.libraries.architecture import Architecture, Own
from fsdp_convert.libraries.differences import differences
from fsdp_convert.libraries.state import Ties
from fsdp_convert.libraries.transformers.config import with_text_field


def embedding_names(model: Any) -> tuple[str | None, str | None]:
    names = {id(module): name for name, module in reversed(list(model.named_modules(remove_duplicate=False)))}
    found = []
    for getter in (model.get_input_embeddings, model.get_output_embeddings):
        try:
            module = getter()
        except (NotImplementedError, AttributeError):
            module = None
        found.append(f"{names[id(module)]}.weight" if id(module) in names and hasattr(module, "weight") else None)
    return found[0], found[1]


def kept_ties(architecture: Architecture) -> Ties:
    """transformers 5 ties T5's head whatever the config says, and unties it when the files differ."""
    is_flat = architecture.text_settings is architecture.settings
    head = architecture.embeddings[1] if is_flat and architecture.config.get("tie_word_embeddings") is False else None
    groups = ([name for name in group if name != head] for group in architecture.declared_ties)
    return [group for group in groups if len(group) > 1]


def untied(tied: Own) -> Own | None:
    """In T5 and its relatives the flag also scales the logits, for transformers 4 if not for 5."""
    result = with_text_field(tied, "tie_word_embeddings", False)
    forward = getattr(inspect.unwrap(type(tied.module).forward), "__code__", None)
    before, after = tied.text_settings.to_dict(), result.text_settings.to_dict()
    if (forward and "tie_word_embeddings" in forward.co_names) or before.get("scale_decoder_outputs"):
        return None
    changed = {path[-1] for path, _, _ in differences(before, after)}
    return result if changed <= {"tie_word_embeddings"} and tied.ties != result.ties else None
