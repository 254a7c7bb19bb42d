"""Where the models and optimizers lie within one checkpoint."""

from fsdp_convert.checkpoint.layouts.file_sets import read_files
from fsdp_convert.checkpoint.layouts.folder import Layout, find_layouts, optimizer_folder, pretrained_weights

__all__ = [
    "Layout",
    "find_layouts",
    "optimizer_folder",
    "pretrained_weights",
    "read_files",
]
