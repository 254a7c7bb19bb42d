"""Where the local piece of a pickled DTensor or ShardedTensor belongs in the whole."""

import itertools
from dataclasses import dataclass, replace
from math import prod
from operator import mul
from typing import Any

from fsdp_convert.formats.archive import Saved, Subclass, dense, subclass_of
from fsdp_convert.formats.contents import integers
from fsdp_convert.formats.damage import MAX_RANKS
from fsdp_convert.formats.decoded import saved_tensor
from fsdp_convert.tensors.boxes import Box, Shape, dot
from fsdp_convert.tensors.dtypes import ElementType


@dataclass(frozen=True)
class Pieces:
    """One rank's share of a tensor."""

    shape: Shape
    element: ElementType
    parts: list[tuple[Shape, Saved]]  # each with its starts
    world_size: int | None  # the least number of ranks that share it; None if it is not sharded


@dataclass(frozen=True)
class Cut:
    """One mesh dimension's cut through a tensor dimension."""

    count: int
    position: int
    split_factor: int = 1


def pieces_of(value: Any) -> Pieces | None:
    """What one rank's file holds of a tensor, or None if the value is no tensor that can be read."""
    if saved := saved_tensor(value):
        return Pieces(saved.sizes, saved.element, [((0,) * len(saved.sizes), saved)], None)
    tensor = subclass_of(value)
    if tensor is None or tensor.name not in ("DTensor", "ShardedTensor"):
        return None
    pieces = _dtensor(tensor) if tensor.name == "DTensor" else _sharded_tensor(tensor)
    if pieces and any(saved.element != tensor.element for _, saved in pieces.parts):
        raise ValueError("a shard has another dtype than its tensor")
    return pieces


def _sharded_tensor(tensor: Subclass) -> Pieces | None:
    shards, metadata, group = tensor.state[:3]
    shape = integers(metadata.fields["size"])
    parts = []
    for shard in shards:
        saved, place = dense(shard.fields["tensor"]), shard.fields["metadata"].fields
        if saved is None:
            return None
        sizes = integers(place["shard_sizes"])
        if len(sizes) != len(saved.sizes) or any(size > held for size, held in zip(sizes, saved.sizes)):
            raise ValueError("a shard is smaller than its metadata says")
        parts.append((integers(place["shard_offsets"]), replace(saved, sizes=sizes)))
    return Pieces(shape, tensor.element, parts, int(group.fields["local_world_size"]))


def _dtensor(tensor: Subclass) -> Pieces | None:
    shape, element, fields = tensor.shape, tensor.element, tensor.fields
    saved, spec = saved_tensor(fields["_local_tensor"]), fields["_spec"].fields
    if saved is None:
        return None
    counts, coordinate = _mesh_shape(spec["mesh"].fields), spec["mesh"].fields["_coordinate_on_dim"]
    if coordinate is None:
        return Pieces(shape, element, [], prod(counts))
    cuts = _cuts(spec, counts, integers(coordinate), len(shape))
    ranges = [owned_ranges(length, along) for length, along in zip(shape, cuts)]
    expected = tuple(sum(map(len, along)) for along in ranges)
    if expected != saved.sizes and not (0 in expected and 0 in saved.sizes):
        raise ValueError(f"a shard has shape {list(saved.sizes)}, where its placement gives {list(expected)}")
    parts = []
    for choice in itertools.product(
        *(zip(along, itertools.accumulate(map(len, along), initial=0)) for along in ranges)
    ):
        local = Box(tuple(at for _, at in choice), tuple(len(owned) for owned, _ in choice))
        part = replace(saved, sizes=local.sizes, offset=saved.offset + dot(local.starts, saved.strides))
        parts.append((tuple(owned.start for owned, _ in choice), part))
    return Pieces(shape, element, parts, prod(counts))


def _cuts(spec: dict[str, Any], counts: Shape, coordinate: Shape, dimensions: int) -> list[list[Cut]]:
    """For each tensor dimension, the cuts through it in the order in which they were made."""
    by_mesh_dim: list[dict[int, Cut]] = [{} for _ in range(dimensions)]
    for mesh_dim, (placement, count, position) in enumerate(zip(spec["placements"], counts, coordinate, strict=True)):
        if placement.kind in ("Shard", "_StridedShard"):
            fields = placement.fields
            by_mesh_dim[fields["dim"]][mesh_dim] = Cut(count, position, fields.get("split_factor", 1))
        elif placement.kind != "Replicate":
            raise ValueError(f"a tensor has the placement {placement.kind}, so no rank holds its final values")
    cuts = [list(along.values()) for along in by_mesh_dim]
    if any(cut.split_factor > 1 for along in cuts for cut in along):
        return [_in_order_made(along) or along for along in cuts]
    for dim, mesh_dims in (entry.args for entry in spec.get("shard_order") or ()):
        if sorted(mesh_dims) != sorted(by_mesh_dim[dim]):
            raise ValueError("a tensor's order of sharding contradicts its placements")
        cuts[dim] = [by_mesh_dim[dim][mesh_dim] for mesh_dim in mesh_dims]
    return cuts


def _in_order_made(cuts: list[Cut]) -> list[Cut] | None:
    """Reorder strided cuts into plain ones, or give None if no order explains their split factors.

    Tensor parallelism cuts a tensor before FSDP does, though it comes later in the mesh. FSDP's placement records
    that as a split factor: the number of pieces that already existed.
    """
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        made = list(itertools.accumulate((earlier.count for earlier in ordered), mul, initial=1))
        if cut.split_factor not in made:
            return None
        ordered.insert(made.index(cut.split_factor), replace(cut, split_factor=1))
    return ordered


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:
        ranks = dense(mesh.get("mesh", mesh.get("_mesh")))
        if ranks is None:
            raise ValueError("its device mesh is of an unknown form")
        return ranks.sizes
    layout = mesh["_layout"].fields
    sizes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return integers([_product(size) for size in (sizes if isinstance(sizes, list | tuple) else [sizes])])


def _product(size: Any) -> Any:
    return prod(map(_product, size)) if isinstance(size, list | tuple) else size


def _chunk(whole: range, count: int, position: int) -> range:
    size = -(-len(whole) // count)
    return whole[position * size : (position + 1) * size]


def owned_ranges(length: int, cuts: list[Cut]) -> list[range]:
    """The indices that a rank holds along one dimension. A split factor means a part of each of that many blocks."""
    owned = range(length)
    for cut in cuts:
        if cut.split_factor > 1:
            if len(cuts) > 1 or cut.split_factor > MAX_RANKS:
                raise ValueError("a tensor is cut in an interleaved order that cannot be told from its placements")
            blocks = (_chunk(owned, cut.split_factor, block) for block in range(min(cut.split_factor, length)))
            return [_chunk(block, cut.count, cut.position) for block in blocks]
        owned = _chunk(owned, cut.count, cut.position)
    return [owned]
