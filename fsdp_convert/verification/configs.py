"""An output's settings against the trained model's. A short input's logits show only some of them."""

import re
from collections.abc import Iterator
from typing import Any

from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes

_SCALE_FIELDS = ("lora_alpha", "use_rslora")
# Scripts and tools set these freely, and a tie that matters shows in the tensors.
_HARMLESS = re.compile(
    r"_.*|(pad|bos|eos)_token_id|id2label|label2id|problem_type|tie_word_embeddings|(torch_)?dtype|transformers_version"
    r"|architectures|auto_map|use_cache|gradient_checkpointing|output_.*|return_dict|attn_implementation|.*dropout"
)


def _changes(found: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted(found.keys() & wanted.keys(), key=str):
        if _HARMLESS.fullmatch(str(key)) or found[key] == wanted[key]:
            continue
        if isinstance(found[key], dict) and isinstance(wanted[key], dict):
            yield from _changes(found[key], wanted[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} is {found[key]} in place of {wanted[key]}"


def config_changes(written: Assembly, trained: Assembly) -> list[str]:
    """Parsed configs are compared, so that defaults and older spellings do not count."""
    return list(_changes(written.blueprint.parse().to_dict(), trained.blueprint.parse().to_dict()))


def check_configs(written: Assembly, trained: Assembly, notes: Notes) -> None:
    """An adapter's scale must be the trained one. Other changes can be deliberate, such as a longer context."""
    found, wanted = written.adapter_config, trained.adapter_config
    for name in _SCALE_FIELDS:
        if found and wanted and (found.get(name) or False) != (wanted.get(name) or False):
            raise VerificationError(
                f"The output's adapter_config.json has {name} {found.get(name)}, but the adapter was trained with "
                f"{wanted.get(name)}. Correct that field, or convert again."
            )
    if changes := config_changes(written, trained):
        notes.add("warning", f"the output's config is not the one that was trained with: {some(changes)}")
