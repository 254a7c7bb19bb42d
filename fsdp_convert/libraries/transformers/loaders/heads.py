"""Whether a base's names on disk suit the class that was trained."""

from collections.abc import Collection
from typing import Any

from fsdp_convert.libraries.state import Placed


def has_other_head(model: Any, names: Collection[str], base: Placed) -> bool:
    """True if the base was saved from a class with another head, so that its names have the wrong prefix."""
    prefix = f"{model.base_model_prefix}."
    is_headless = any(name == prefix + key for name, key in base.renamed_from.items())
    has_head = any(key == prefix + name for name, key in base.renamed_from.items())
    return has_head or (is_headless and any(name not in base.tensors for name in names))
