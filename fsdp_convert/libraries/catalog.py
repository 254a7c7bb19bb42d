"""The libraries, each as one function that offers the architectures that a base could stand for.

Each is imported only for a base that needs it, since importing one takes seconds.
"""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes


def is_diffusers_model(base: Base) -> bool:
    """A few diffusers classes take an argument called model_type, but none has transformers' stamp."""
    keys = base.config.keys()
    is_stamped = "_diffusers_version" in keys and "transformers_version" not in keys
    return "_class_name" in keys and (is_stamped or "model_type" not in keys)


def candidates(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[Architecture]:
    """The likeliest comes first."""
    offered: Iterator[Architecture]
    if not is_diffusers_model(base):
        from fsdp_convert.libraries.transformers import sentences

        offered = sentences.offer(checkpoint, base, options, notes)
    elif find_spec("diffusers"):
        from fsdp_convert.libraries.diffusers import architecture

        offered = architecture.offer(checkpoint, base, options, notes)
    else:
        raise ModelError(
            f"{base.folder} is a diffusers model ({base.named_class}), and diffusers is not installed. Run "
            "`pip install diffusers`, or use --raw to consolidate the tensors under their own names."
        )
    is_in_pipeline = bool(base.subfolder) and (base.repo / "model_index.json").is_file()
    return (replace(found, subfolder=base.subfolder, is_in_pipeline=is_in_pipeline) for found in offered)
