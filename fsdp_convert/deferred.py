"""torch, imported when an attribute is first used. The import takes seconds, and reading an index does not need it.

The modules that `inspect` uses take torch from here, and postpone their annotations.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]

if TYPE_CHECKING:
    import torch
else:

    class _Torch:
        def __getattr__(self, name: str) -> Any:
            return getattr(import_module("torch"), name)

    torch = _Torch()
