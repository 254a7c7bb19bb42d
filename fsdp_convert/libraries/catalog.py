"""The libraries, each as one function that offers the architectures that a base could stand for.

Each is imported only for a base that needs it, since importing one takes seconds.
"""

from collections.abc import Iterator

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes


def candidates(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[Architecture]:
    """The likeliest comes first."""
    from fsdp_convert.libraries.transformers.candidates import offer

    return offer(checkpoint, base, options, notes)
