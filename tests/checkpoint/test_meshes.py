"""Per-rank DTensor files: every shard goes where torch's own placement logic took it from."""

import inspect
import itertools
import json
import pickle
from contextlib import nullcontext
from math import prod
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.checkpoint.reading import read
from tests.tensors.strategies import numbered
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.ranks import run_on_ranks


def mesh_of(shape: tuple[int, ...], rank: int) -> DeviceMesh:
    """A mesh as one rank sees it, with no process group."""
    mesh = DeviceMesh("cpu", torch.arange(prod(shape)).view(shape), _init_backend=False, _rank=rank)
    mesh._coordinate_on_dim = list(itertools.product(*map(range, shape)))[rank]
    return mesh


def shard_of(whole: torch.Tensor, mesh: DeviceMesh, dims: list[int | None], order: list[int]) -> DTensor:
    """Cut `dims[k]` along mesh dimension `k`, taking the mesh dimensions in `order`, as FSDP does after TP."""
    local, placements = whole, [Replicate()] * mesh.ndim
    for turn, mesh_dim in enumerate(order):
        if (dim := dims[mesh_dim]) is not None:
            pieces, _ = Shard(dim)._split_tensor(local, mesh.size(mesh_dim), with_padding=False, contiguous=False)
            local = pieces[mesh.get_coordinate()[mesh_dim]]
            made = prod(mesh.size(other) for other in order[:turn] if other > mesh_dim and dims[other] == dim)
            placements[mesh_dim] = _StridedShard(dim, split_factor=made) if made > 1 else Shard(dim)
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


def save_ranks(folder: Path, shape: tuple[int, ...], share) -> Path:
    for rank in range(prod(shape)):
        torch.save({"weight": share(mesh_of(shape, rank))}, folder / f"pytorch_model_fsdp_0_rank{rank}.bin")
    return folder


@pytest.mark.fuzz
@settings(max_examples=2 * settings().max_examples)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.lists(st.integers(1, 13), min_size=1, max_size=3), st.data()
)
def test_random_tensors_are_rebuilt_from_random_meshes(tmp_path_factory, mesh_shape, shape, data):
    whole = numbered(tuple(shape))
    dims = [data.draw(st.sampled_from([*range(len(shape)), 0, None])) for _ in mesh_shape]
    order = data.draw(st.permutations(range(len(mesh_shape))))
    folder = save_ranks(
        tmp_path_factory.mktemp("mesh"), tuple(mesh_shape), lambda mesh: shard_of(whole, mesh, dims, order)
    )
    assert torch.equal(read(folder)["weight"], whole)


@pytest.mark.fuzz
@given(st.integers(1, 30), st.integers(2, 4), st.integers(2, 4))
def test_interleaved_blocks_are_rebuilt(tmp_path_factory, rows, world_size, blocks):
    whole, placement = numbered((rows, 2)), _StridedShard(0, split_factor=blocks)
    pieces, _ = placement._split_tensor(whole, world_size, with_padding=False)

    def share(mesh):
        return DTensor.from_local(pieces[mesh.get_coordinate()[0]], mesh, [placement], shape=whole.shape, stride=(2, 1))

    assert torch.equal(read(save_ranks(tmp_path_factory.mktemp("mesh"), (world_size,), share))["weight"], whole)


def test_an_explicit_order_of_sharding_is_followed(tmp_path):
    specs = pytest.importorskip("torch.distributed.tensor._dtensor_spec")
    if not hasattr(specs, "ShardOrderEntry"):
        pytest.skip("this torch has no explicit order")
    whole = numbered((8, 2))

    def share(mesh):
        tensor = shard_of(whole, mesh, [0, 0], [1, 0])
        order = (specs.ShardOrderEntry(0, (1, 0)),)
        tensor._spec = specs.DTensorSpec(mesh, (Shard(0), Shard(0)), tensor._spec.tensor_meta, shard_order=order)
        return tensor

    assert torch.equal(read(save_ranks(tmp_path, (2, 2), share))["weight"], whole)


def _save_on_real_meshes(folder: Path) -> None:
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    choices = [Shard(0), Shard(1), Replicate()]
    layouts = [(grid, pair) for pair in itertools.product(choices, repeat=2)]
    layouts += [(mesh, [one]) for mesh in (grid["outer"], grid["inner"], grid._flatten()) for one in choices]
    state = {
        f"{index}.{rows}": distribute_tensor(numbered((rows, 5)), mesh, placements)
        for index, (mesh, placements) in enumerate(layouts)
        for rows in (1, 7)
    }
    dcp.save(state, checkpoint_id=folder / "dcp")
    torch.save(state, folder / f"model_world_size_4_rank_{dist.get_rank()}.pt")


def test_whatever_real_ranks_distribute_is_rebuilt(tmp_path):
    run_on_ranks(4, _save_on_real_meshes, tmp_path)
    expected = {f"{index}.{rows}": numbered((rows, 5)) for index in range(18) for rows in (1, 7)}
    assert_same_tensors(read(tmp_path), expected)
    assert_same_tensors(read(tmp_path / "dcp"), expected)


class _Layout:
    pass


def _older_mesh(form: str, mesh: DeviceMesh) -> dict:
    state = {"_coordinate_on_dim": list(mesh.get_coordinate())}
    if form == "tensor of ranks":
        return state | {"device_type": "cuda", "mesh": mesh.mesh.clone()}
    if form == "private tensor of ranks":
        return state | {"_device_type": "cuda", "_mesh": mesh.mesh.clone()}
    layout = _Layout()
    layout.shape, layout.stride = ((3, 2), 2), ((4, 2), 1)  # the first dimension is two that were flattened
    return state | {"_layout": layout, "_rank_map": torch.arange(24)}


@pytest.mark.parametrize("form", ["tensor of ranks", "private tensor of ranks", "nested layout"])
def test_the_meshes_of_older_torch_versions_are_read(tmp_path, form):
    whole = numbered((37, 3))
    with mock.patch.object(DeviceMesh, "__getstate__", lambda mesh: _older_mesh(form, mesh), create=True):
        save_ranks(tmp_path, (6, 2), lambda mesh: shard_of(whole, mesh, [0, 0], [1, 0]))
    assert torch.equal(read(tmp_path)["weight"], whole)


class _OlderPickle:
    """Stands for the pickle module, and writes the class paths of torch 2.4 and before."""

    __name__ = "pickle"

    class Pickler(pickle._Pickler):
        def save_global(self, thing, name=None):
            module = thing.__module__.replace("distributed.tensor._dtensor_spec", "distributed.tensor.placement_types")
            module = module.replace("distributed.tensor", "distributed._tensor")
            self.write(pickle.GLOBAL + f"{module}\n{name or thing.__name__}\n".encode())
            self.memoize(thing)


def test_the_class_paths_of_older_torch_versions_are_read(tmp_path):
    whole = numbered((7, 3))
    for rank in range(3):
        state = {"weight": shard_of(whole, mesh_of((3,), rank), [0], [0])}
        torch.save(state, tmp_path / f"model_world_size_3_rank_{rank}.pt", pickle_module=_OlderPickle)
    assert b"distributed._tensor" in (tmp_path / "model_world_size_3_rank_0.pt").read_bytes()
    assert torch.equal(read(tmp_path)["weight"], whole)


@pytest.mark.parametrize("names", ["ckpt_rank_{}.pt", "ep0-ba2-rank{}.pt", "rank{:02}.pth", "{{x}}-rank{}.pt"])
def test_a_scripts_own_file_names_are_read_in_numeric_order(tmp_path, names):
    whole = numbered((37, 2))
    for rank in range(12):
        torch.save({"weight": shard_of(whole, mesh_of((12,), rank), [0], [0])}, tmp_path / names.format(rank))
    assert torch.equal(read(tmp_path)["weight"], whole)
    assert torch.equal(read(tmp_path / names.format(3))["weight"], whole)


def test_a_lost_last_rank_is_named_though_no_file_name_counts_the_ranks(tmp_path):
    save_ranks(tmp_path, (4,), lambda mesh: shard_of(numbered((3, 2)), mesh, [0], [0]))
    (tmp_path / "pytorch_model_fsdp_0_rank3.bin").unlink()
    with pytest.raises(CheckpointError, match=r"pytorch_model_fsdp_0_rank3.bin"):
        read(tmp_path)


def test_one_ranks_file_in_place_of_anothers_is_refused(tmp_path):
    save_ranks(tmp_path, (2,), lambda mesh: shard_of(numbered((4, 2)), mesh, [0], [0]))
    first, second = sorted(tmp_path.iterdir())
    second.write_bytes(first.read_bytes())
    with pytest.raises(CheckpointError, match=second.name):
        read(tmp_path)


def test_partial_sums_are_refused(tmp_path):
    save_ranks(tmp_path, (2,), lambda mesh: DTensor.from_local(torch.ones(3), mesh, [Partial()]))
    with pytest.raises(CheckpointError, match="Partial"):
        read(tmp_path)


@pytest.mark.parametrize("rows", [4, 5])
def test_local_pieces_without_placements_are_refused(tmp_path, rows):
    save_ranks(tmp_path, (2,), lambda mesh: shard_of(numbered((rows, 2)), mesh, [0], [0]).to_local().clone())
    with pytest.raises(CheckpointError, match="weight"):
        read(tmp_path)


def test_statistics_that_each_rank_keeps_for_itself_are_the_first_rank_s(tmp_path, tmp_path_factory):
    save_ranks(tmp_path, (2,), lambda mesh: torch.full((3,), 1.0 + mesh.get_coordinate()[0]))
    report = fsdp_convert.convert(tmp_path, raw=True, output=tmp_path_factory.mktemp("output"))
    assert [note.code for note in report.notes if note.kind == "warning"] == ["ranks-differ"]
    assert tensors_on_disk(Path(report.output))["weight"].equal(torch.ones(3))


def _save_two_groups(folder: Path, experts: list[torch.Tensor]) -> None:
    """Each pair of ranks shards its own tensor under the same key, as under expert parallelism."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "ep_fsdp"))
    own = experts[grid.get_coordinate()[0]]
    state = {"experts": distribute_tensor(own, grid["ep_fsdp"], [Shard(1)])}
    for name, is_zip in (("zip", True), ("no checksums", False)):
        (folder / name).mkdir(exist_ok=True)
        file = folder / name / f"model_world_size_4_rank_{dist.get_rank()}.pt"
        torch.save(state, file, _use_new_zipfile_serialization=is_zip)
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        dcp.save(state, checkpoint_id=folder / "dcp", use_collectives=False)


def _save_equal_and_unequal_groups(folder: Path) -> None:
    first, second = numbered((2, 4, 3)), numbered((2, 4, 3))
    second[-1, -1, -1] += 1
    _save_two_groups(folder / "equal", [first, first])
    _save_two_groups(folder / "unequal", [first, second])


def test_pieces_with_one_box_are_replicas_only_if_they_are_equal(tmp_path):
    for name in ("equal", "unequal"):
        (tmp_path / name).mkdir()
    run_on_ranks(4, _save_equal_and_unequal_groups, tmp_path)
    for folder in (tmp_path / "equal").iterdir():
        assert read(folder)["experts"].equal(numbered((2, 4, 3)))
        with pytest.raises(CheckpointError, match="experts"):
            read(tmp_path / "unequal" / folder.name)


@pytest.mark.parametrize("change", [0, 1])
def test_safetensors_pieces_with_one_box_are_compared_by_value(tmp_path, change):
    whole = numbered((4, 2))
    for rank, start in enumerate((0, 2, 2)):
        offsets = json.dumps({"weight": {"saved_offsets": [start, 0]}})
        piece = {"weight": whole[start : start + 2] + change * (rank == 2)}
        file = tmp_path / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(piece, file, {"DCP_SHARDING_INFO": offsets})
    with pytest.raises(CheckpointError, match="shard-00003") if change else nullcontext():
        assert read(tmp_path)["weight"].equal(whole)
