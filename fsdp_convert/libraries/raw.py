"""The architecture of `--raw`: tensors under their own names, with no class behind them."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture, Json
from fsdp_convert.libraries.state import Ties
from fsdp_convert.tensors.boxes import Shape


@dataclass(frozen=True)
class Raw(Architecture):
    """Nothing tells its parameters from its buffers, so it declares neither."""

    stored_shapes: dict[str, Shape] = field(default_factory=dict)

    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        raise ModelError("--raw builds no model. Pass --base in its place.")

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.stored_shapes

    @cached_property
    def parameters(self) -> dict[str, bool]:
        return {}

    @cached_property
    def buffers(self) -> set[str]:
        return set(self.shapes)

    @cached_property
    def declared_ties(self) -> Ties:
        return []

    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        return {}

    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        return []
