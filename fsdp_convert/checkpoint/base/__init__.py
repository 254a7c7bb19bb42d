"""The model that training started from: which it is, its config and its weights."""

from fsdp_convert.checkpoint.base.base import Base, named_class
from fsdp_convert.checkpoint.base.choice import Bases, open_config, open_repo, saved_adapter_config
from fsdp_convert.checkpoint.base.quantisation import unquantised

__all__ = ["Base", "Bases", "named_class", "open_config", "open_repo", "saved_adapter_config", "unquantised"]
