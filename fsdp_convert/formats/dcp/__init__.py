"""Folders written by `torch.distributed.checkpoint`."""

from fsdp_convert.formats.dcp.folder import is_dcp, read_dcp

__all__ = ["is_dcp", "read_dcp"]
