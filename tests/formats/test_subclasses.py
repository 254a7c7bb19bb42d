"""Other libraries' classes in a checkpoint are read as data, without those libraries."""

import dataclasses

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial

import fsdp_convert
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import Unsupported
from fsdp_convert.formats.torch_files import read_unsharded
from tests.checkpoint.reading import opened, read, weights
from tests.checkpoint.test_meshes import mesh_of, save_ranks, shard_of
from tests.checkpoint.test_untrusted import edited_metadata
from tests.formats.posing import TORCHAO, as_torchao, float8_weight, packed_weight, posing
from tests.formats.test_unpickle import place
from tests.tensors.strategies import numbered
from tests.training import synthetic
from tests.training.assertions import assert_same_tensors
from tests.training.synthetic import by_rows, write_dcp


def _in_dcp(folder, whole, wrap, monkeypatch):
    transform = synthetic._SlicingPlanner.transform_object
    monkeypatch.setattr(synthetic._SlicingPlanner, "transform_object", lambda *args: wrap(transform(*args)))
    return write_dcp({"block.weight": whole}, folder)


def _in_rank_files(folder, whole, wrap, _):
    def share(mesh):
        shard = shard_of(whole, mesh, [0], [0])
        shard._local_tensor = wrap(shard._local_tensor)
        return shard

    for rank in range(3):
        torch.save({"block.weight": share(mesh_of((3,), rank))}, folder / f"pytorch_model_fsdp_0_rank{rank}.bin")
    return folder


def _in_one_file(folder, whole, wrap, _):
    torch.save({"block.weight": wrap(whole)}, folder / "pytorch_model.bin")
    return folder


SAVERS = pytest.mark.parametrize("save", [_in_dcp, _in_rank_files, _in_one_file])


@SAVERS
def test_a_float8_training_weight_gives_its_master_weight(tmp_path, monkeypatch, save):
    with as_torchao():
        save(tmp_path, numbered((7, 4)), float8_weight, monkeypatch)
    assert_same_tensors(read(tmp_path), {"block.weight": numbered((7, 4))})
    tensor = opened(tmp_path)[0].contents.tensors["block.weight"]
    assert tensor.chunks.read_with_torch(tensor) is None


@SAVERS
def test_a_weight_of_an_unknown_class_is_named_as_unsupported(tmp_path, monkeypatch, save):
    with as_torchao():
        save(tmp_path, numbered((7, 4)), packed_weight, monkeypatch)
    with pytest.raises(Unsupported, match=r"block\.weight .* torchao\.imitated\.NF4Tensor"):
        read(tmp_path)


def _low_bit(kind):
    """Stores rows of small integers exactly. Each row is one block, with its own scale."""

    def wrap(tensor):
        scale = tensor[:, 0].clone()
        codes, table = (tensor / scale[:, None]).to(torch.uint8), {"qmap": torch.arange(15.0, -1, -1)}
        if kind == "OptimStateFp8":
            return TORCHAO[kind](tensor.shape, codes=codes.to(torch.float8_e4m3fn), scale=scale)
        codes = 15 - codes
        if kind == "OptimState4bit":
            codes = codes.flatten()[::2] << 4 | codes.flatten()[1::2]
        return TORCHAO[kind](tensor.shape, codes=codes, scale=scale, **table)

    return wrap


@SAVERS
@pytest.mark.parametrize("kind", ["OptimState8bit", "OptimState4bit", "OptimStateFp8"])
def test_a_low_bit_moment_is_dequantised(tmp_path, monkeypatch, save, kind):
    moment = torch.arange(1.0, 8)[:, None] * torch.tensor([1, 2, 9, 14]).repeat(1024)
    with as_torchao():
        save(tmp_path, moment, _low_bit(kind), monkeypatch)
    assert torch.equal(read(tmp_path)["block.weight"], moment)


def test_an_index_with_a_trainers_own_classes_is_read(tmp_path):
    record = dataclasses.make_dataclass("_StorageInfo", ["relative_path", "offset", "length"])
    settings = dataclasses.make_dataclass("Settings", ["rate"])
    with posing("olmo_core.checkpoint", record, settings), edited_metadata(write_dcp(weights(), tmp_path)) as index:
        index.storage_data = {
            key: record(at.relative_path, at.offset, at.length) for key, at in index.storage_data.items()
        }
        index.storage_meta = settings(0.1)
    assert_same_tensors(read(tmp_path), weights())


def test_a_gap_fails_only_the_job_that_needs_the_tensor(tmp_path):
    def cut(key, shape, world_size):
        return by_rows(key, shape, world_size)[: 1 if key.endswith("exp_avg") else None]

    optimizer = {"state": {"embed.weight": {"exp_avg": torch.ones(7, 5)}}, "param_groups": [{"lr": 0.1}]}
    write_dcp({"model": weights(), "optimizer": optimizer}, tmp_path, cut=cut)
    assert_same_tensors(read(tmp_path), weights())
    assert "exp_avg [7, 5] leave gaps" in fsdp_convert.inspect(tmp_path).optimizer["problem"]


def test_a_partial_sum_in_the_training_state_does_not_fail_the_weights(tmp_path):
    for rank in range(2):
        loss = DTensor.from_local(torch.ones(1), mesh_of((2,), rank), [Partial()])
        torch.save({"model": weights(), "train_state": {"loss": loss}}, tmp_path / f"saved_rank_{rank}.pt")
    assert_same_tensors(read(tmp_path), weights())
    (tmp_path / "partial").mkdir()
    with pytest.raises(CheckpointError, match="Partial"):
        opened(
            save_ranks(tmp_path / "partial", (2,), lambda mesh: DTensor.from_local(torch.ones(1), mesh, [Partial()]))
        )


def test_state_of_a_dtype_that_cannot_be_read_does_not_fail_the_weights(tmp_path):
    state = {"phase": torch.ones(2, dtype=torch.complex128), "mask": torch.eye(2).to_sparse(), "make": dict.fromkeys}
    torch.save({"model": weights(), "train_state": state}, tmp_path / "saved.pt")
    assert_same_tensors(read(tmp_path / "saved.pt"), weights())


def test_one_ranks_file_gives_what_is_not_sharded(tmp_path):
    shard = shard_of(numbered((7, 4)), mesh_of((3,), 1), [0], [0])
    torch.save({"state": {"exp_avg": shard, "step": torch.tensor(5.0)}, "lr": 0.1}, tmp_path / "rank1.pt")
    contents = read_unsharded(place(tmp_path / "rank1.pt"))
    assert {key: tensor.read().item() for key, tensor in contents.tensors.items()} == {"state.step": 5.0}
    assert contents.values["lr"]() == 0.1
