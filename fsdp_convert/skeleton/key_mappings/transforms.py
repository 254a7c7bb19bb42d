"""The steps that a row can name. Each turns lazy tensors into lazy views, or raises ValueError if they do not fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from fsdp_convert.tensors import views
from fsdp_convert.tensors.computed import Materialised
from fsdp_convert.tensors.lazy import Lazy, cast

MAX_PARTS = 4096


@dataclass(frozen=True)
class TargetModel:
    """What a table may ask about the model that it converts to."""

    settings: Any  # the parsed config: an object in transformers, a mapping in diffusers
    names: list[str]  # one of each kind in its state dict
    model_type: str | None
    run: Mapping[str, Any]  # the trainer's own settings

    def size(self, *spellings: str) -> int:
        for spelling in spellings:
            if isinstance(value := setting(self.settings, spelling), int) and value > 0:
                return value
        raise ValueError(f"the base's config has no {spellings[0]}")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def key_value_heads(self) -> int:
        return self.size("num_key_value_heads", "num_attention_heads")

    @property
    def head_size(self) -> int:
        return setting(self.settings, "head_dim") or self.size("hidden_size") // self.heads


def setting(settings: Any, name: str) -> Any:
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


class Given(NamedTuple):
    """What a step knows besides its tensors."""

    dim: int  # as written in brackets after its name
    parts: int  # how many names the row has for its results
    model: TargetModel


def _unflatten(tensor: Lazy, dim: int, *sizes: int) -> Lazy:
    """Cut one dimension into `sizes` and a last factor that takes what is left."""
    rest = tensor.shape[dim]
    for size in sizes:
        if rest % size:
            raise ValueError(f"{tensor.shape[dim]} does not divide into {' x '.join(map(str, sizes))} equal parts")
        rest //= size
    return views.reshape(tensor, (*tensor.shape[:dim], *sizes, rest, *tensor.shape[dim + 1 :]))


def _flatten(tensor: Lazy, dim: int, count: int) -> Lazy:
    """Make one dimension of the `count` that begin at `dim`."""
    before, after = tensor.shape[:dim], tensor.shape[dim + count :]
    return views.reshape(tensor, (*before, prod(tensor.shape[dim : dim + count]), *after))


def _transpose(tensors: list[Lazy], _: Given) -> list[Lazy]:
    return [views.transpose(tensor) for tensor in tensors]


def _hidden_last(tensors: list[Lazy], given: Given) -> list[Lazy]:
    width = given.model.size("hidden_size")
    if any(tensor.shape[-2:].count(width) != 1 for tensor in tensors):
        raise ValueError(f"its shape does not show which dimension is the model's width of {width}")
    return [tensor if tensor.shape[-1] == width else views.transpose(tensor) for tensor in tensors]


def _split(tensors: list[Lazy], given: Given) -> list[Lazy]:
    return _unstack([_unflatten(tensor, given.dim, given.parts) for tensor in tensors], given)


def _join(tensors: list[Lazy], given: Given) -> list[Lazy]:
    if any(len(tensor.shape) <= given.dim for tensor in tensors):
        raise IndexError(given.dim)
    return [views.concat(tensors, given.dim)]


def _unstack(tensors: list[Lazy], given: Given) -> list[Lazy]:
    if len(tensors) != 1 or tensors[0].shape[given.dim] > MAX_PARTS:
        raise ValueError(f"only one tensor can be cut at a time, into at most {MAX_PARTS:,} parts")
    return [views.select(tensors[0], given.dim, index) for index in range(tensors[0].shape[given.dim])]


def _stack(tensors: list[Lazy], given: Given) -> list[Lazy]:
    return _join([views.reshape(t, (*t.shape[: given.dim], 1, *t.shape[given.dim :])) for t in tensors], given)


def _interleave(tensors: list[Lazy], given: Given) -> list[Lazy]:
    (stacked,) = _stack(tensors, given._replace(dim=given.dim + 1))
    return [_flatten(stacked, given.dim, 2)]


def _unflatten_experts(tensors: list[Lazy], given: Given) -> list[Lazy]:
    experts = given.model.size("num_experts", "num_local_experts", "n_routed_experts")
    return [_unflatten(tensor, 0, experts) for tensor in tensors]


def _deinterleave_rope(tensors: list[Lazy], given: Given) -> list[Lazy]:
    size = given.model.head_size
    if any(tensor.shape[0] % size for tensor in tensors):
        raise ValueError(f"its rows are not whole heads of {size}")
    pairs = (_unflatten(tensor, 0, tensor.shape[0] // size, size // 2) for tensor in tensors)
    return [_flatten(views.transpose(tensor, 1, 2), 0, 3) for tensor in pairs]


def _cut_qkv(tensors: list[Lazy], model: TargetModel, blocks: int) -> list[Lazy]:
    """The rows are `blocks` equal blocks, each with its query heads, then its key heads, then its value heads."""
    heads, shared, size = model.heads, model.key_value_heads, model.head_size
    if [tensor.shape[0] for tensor in tensors] != [(heads + 2 * shared) * size]:
        raise ValueError(f"the base has {heads} heads and {shared} key-value heads of {size} rows each")
    tensor, queries, keys = _unflatten(tensors[0], 0, blocks), heads * size // blocks, shared * size // blocks
    ranges = ((0, queries), (queries, keys), (queries + keys, keys))
    return [_flatten(views.narrow(tensor, 1, start, rows), 0, 2) for start, rows in ranges]


def _split_qkv(tensors: list[Lazy], given: Given) -> list[Lazy]:
    return _cut_qkv(tensors, given.model, 1)


def _split_grouped_qkv(tensors: list[Lazy], given: Given) -> list[Lazy]:
    return _cut_qkv(tensors, given.model, given.model.key_value_heads)


def _group_qkv(tensors: list[Lazy], given: Given) -> list[Lazy]:
    return [_flatten(views.concat([_unflatten(t, 0, given.model.key_value_heads) for t in tensors], 1), 0, 2)]


def _add_one(tensors: list[Lazy], _: Given) -> list[Lazy]:
    """The sum is in float32, since 16 bits would lose most of a small weight."""
    wide = [cast(tensor, torch.float32) for tensor in tensors]
    return [Materialised("aten.add.Scalar", ((tensor, 1), {}), 0, tensor.shape, tensor.dtype) for tensor in wide]


class Operation(NamedTuple):
    run: Callable[[list[Lazy], Given], list[Lazy]]
    takes_dim: bool = False
    suits_lora: bool = True  # doing it to LoRA's B does it to the product BA, provided that B keeps its columns


OPERATIONS = {
    "transpose": Operation(_transpose, suits_lora=False),
    "hidden_last": Operation(_hidden_last, suits_lora=False),
    "split": Operation(_split, takes_dim=True),
    "unstack": Operation(_unstack, takes_dim=True),
    "join": Operation(_join, takes_dim=True, suits_lora=False),
    "stack": Operation(_stack, takes_dim=True, suits_lora=False),
    "interleave": Operation(_interleave, takes_dim=True, suits_lora=False),
    "unflatten_experts": Operation(_unflatten_experts, suits_lora=False),
    "deinterleave_rope": Operation(_deinterleave_rope),
    "split_qkv": Operation(_split_qkv),
    "split_grouped_qkv": Operation(_split_grouped_qkv),
    "group_qkv": Operation(_group_qkv),
    "add_one": Operation(_add_one, suits_lora=False),
}


class Transform(NamedTuple):
    name: str
    dim: int = 0

    def apply(self, tensors: list[Lazy], parts: int, model: TargetModel) -> list[Lazy]:
        try:
            return OPERATIONS[self.name].run(tensors, Given(self.dim, parts, model))
        except (IndexError, ZeroDivisionError) as error:
            raise ValueError(f"it is empty or has too few dimensions for {self.name}") from error
