"""Signs that a checkpoint or its base was written by a later transformers than the installed one."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.libraries.releases import Release, installed, needs_newer
from fsdp_convert.libraries.transformers.architecture import TransformersModel
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes


class _Change(NamedTuple):
    """A change to the names of models' tensors, which older releases cannot undo."""

    since: Release
    what: str
    before: str  # a pattern that the model's names matched until then
    after: str  # one that they match now


_CHANGES = (
    _Change(
        (4, 52),
        "a vision-language model's parts under `model`",
        r"^(language_model|visual)\.",
        r"(^|\.)model\.language_model\.(layers|embed_tokens)\.",
    ),
    _Change(
        (5, 0),
        "each layer's experts fused into one tensor",
        r"\.experts\.0\.",
        r"\.experts\.(gate_up_proj$|(base_layer\.)*lora_A\.)",
    ),
    _Change(
        (5, 6),
        "a vision tower without its `vision_model` level",
        r"vision_tower\.vision_model\.",
        r"vision_tower\.(embeddings|encoder)\.",
    ),
)


def check_installed_release(model: TransformersModel, checkpoint: Checkpoint, base: Base, notes: Notes) -> None:
    """Refuse names that the installed transformers cannot place, and warn of settings that it would ignore."""
    for change in _CHANGES:
        if installed("transformers") < change.since and any(re.search(change.before, name) for name in model.shapes):
            _refuse(change, "The checkpoint", checkpoint.tensors)
            _refuse(change, base.name, base.tensors)
    if ignored := model.ignored_fields:
        notes.add(
            "warning",
            "newer-config",
            f"the config was saved by transformers 5, and the installed transformers loads it with another "
            f"{some(ignored)}. The output keeps that config, so it needs the major version that training ran with",
        )


def _refuse(change: _Change, holder: str, keys: Iterable[str]) -> None:
    """Such tensors would otherwise be reported as missing, or be taken for those of a smaller class."""
    if key := next(filter(re.compile(change.after).search, keys), None):
        since = ".".join(map(str, change.since))
        raise needs_newer("transformers", f"{holder} has {change.what}, as in transformers {since} and later ({key})")
