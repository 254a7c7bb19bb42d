"""What `from_pretrained` and `save_pretrained` do, which transformers 5 rewrote.

`v4` and `v5` offer the same functions, and `loader` is the one for the installed release.
"""

from typing import TYPE_CHECKING

from fsdp_convert.libraries.releases import installed

if TYPE_CHECKING or installed("transformers") >= (5, 0):
    from fsdp_convert.libraries.transformers.loaders import v5 as loader
else:
    from fsdp_convert.libraries.transformers.loaders import v4 as loader

__all__ = ["loader"]
