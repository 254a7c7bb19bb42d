"""The `Plan`: which bytes go where, as frozen data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fsdp_convert.checkpoint.skip_reasons import Skip, SkippedTensors, SkipReason
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import some
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Entry:
    name: str
    tensor: Lazy
    offset: int
    is_parameter: bool  # a buffer may hold infinities, as masks and bounds do


@dataclass(frozen=True)
class TensorFile:
    """A file whose offsets are known before any tensor is read."""

    path: str
    size: int
    entries: tuple[Entry, ...]
    head: bytes  # the bytes at its start that do not depend on the tensors' values

    def headers(self, checksums: Sequence[int]) -> list[tuple[int, bytes]]:
        """All the bytes that are not tensors, each with its offset, given the entries' checksums."""
        return [(0, self.head)]


@dataclass(frozen=True)
class Plan:
    """It cannot be made unless every stored tensor of its sources is written, or has a skip reason."""

    kind: str  # model, adapter, raw or resume
    skeleton: Skeleton
    tensor_files: tuple[TensorFile, ...]
    side_files: dict[str, bytes]
    skipped: SkippedTensors
    dtype: torch.dtype | None  # of most weights
    rounding: str | None = None  # nearest or stochastic; None if the output holds the exact values
    usage: list[str] = field(default_factory=list)  # lines of Python, with {output} and {base} for those two paths
    quantization: str | None = None  # fp8 or mxfp4; `dtype` is then that of the other weights
    unused: dict[str, Skip] = field(init=False)  # each stored tensor whose values the output does not hold

    def __post_init__(self) -> None:
        object.__setattr__(self, "unused", unused_tensors(self.skeleton, self.tensors(), self.skipped))

    @property
    def size(self) -> int:
        return sum(self.file_sizes().values())

    def file_sizes(self) -> dict[str, int]:
        return {tensor_file.path: tensor_file.size for tensor_file in self.tensor_files} | {
            path: len(data) for path, data in self.side_files.items()
        }

    def tensors(self) -> list[Lazy]:
        return [entry.tensor for tensor_file in self.tensor_files for entry in tensor_file.entries]


def unused_tensors(skeleton: Skeleton, written: list[Lazy], skipped: SkippedTensors) -> dict[str, Skip]:
    """The stored tensors that `written` are not computed from, by their keys. Raises if one has no skip reason."""
    used = {node for tensor in written for node in tensor.nodes()}
    unused: dict[str, Skip] = {}
    for source in skeleton.sources:
        left = {key: tensor for key, tensor in source.tensors.items() if tensor not in used and tensor.numel}
        if lost := [key for key, tensor in left.items() if tensor not in skipped]:
            raise ModelError(
                f"{some(lost)} in {source.place} would not reach the output, and nothing explains why. Keep the "
                "checkpoint, and report this as a bug. --raw writes every tensor under its own name."
            )
        unused |= {key: skip for key, skip in source.skipped_keys.items() if source.contents.tensors[key] not in used}
        unused |= {
            key: skipped[tensor] for key, tensor in left.items() if skipped[tensor].reason is not SkipReason.DUPLICATE
        }
    return unused
