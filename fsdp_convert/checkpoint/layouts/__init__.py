"""Where the models and optimizers lie within one checkpoint."""

from fsdp_convert.checkpoint.layouts.file_sets import read_files
from fsdp_convert.checkpoint.layouts.folder import Layout, find_layouts, optimizer_folder, pretrained_weights
from fsdp_convert.checkpoint.layouts.names import WEIGHT_SUFFIXES, WEIGHTS_FILE

__all__ = [
    "WEIGHTS_FILE",
    "WEIGHT_SUFFIXES",
    "Layout",
    "find_layouts",
    "optimizer_folder",
    "pretrained_weights",
    "read_files",
]
