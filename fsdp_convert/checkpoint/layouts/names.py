"""What the name of a file or folder says about its contents."""

import re

from fsdp_convert.checkpoint.file_names import PRETRAINED_FILE

_LAID_OUT = re.compile(
    r"(?:pytorch_model(?:_fsdp)?|model)(?:_(?P<model>\d+))?"
    r"(?:\.(?:bin|safetensors)|(?:_world_size_\d+)?_rank[-_]?\d+\.\w+)"
    rf"|shard-\d+-model-.*|{PRETRAINED_FILE.pattern}"
)


def stem(name: str) -> str:
    return name.partition(".")[0]


def laid_out_index(name: str) -> str | None:
    """The index of the model that a file belongs to, if the file has a name that a known trainer gives."""
    match = _LAID_OUT.fullmatch(name)
    return (match["model"] or "0") if match and not match["variant"] else None
