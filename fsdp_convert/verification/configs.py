"""An output's settings against the trained model's. A short input's logits show only some of them."""

import re

from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.differences import brief, differences
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes

_SCALE_FIELDS = ("lora_alpha", "use_rslora")
# Scripts and tools set these freely, and a tie that matters shows in the tensors.
_HARMLESS = re.compile(r"(pad|bos|eos)_token_id|id2label|label2id|problem_type|tie_word_embeddings|.*dropout")


def config_changes(written: Assembly, trained: Assembly) -> list[str]:
    found, wanted = written.architecture.parsed_config, trained.architecture.parsed_config
    return [
        f"{'.'.join(map(str, path))} is {brief(old)} in place of {brief(new)}"
        for path, old, new in differences(found, wanted, deep=True)
        if not any(_HARMLESS.fullmatch(str(key)) for key in path)
    ]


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
        notes.add(
            "warning", "config-differs", f"the output's config is not the one that was trained with: {some(changes)}"
        )
