"""Tensors of many bands, which the tiny trained models never have."""

import json
import zlib

import pytest
import torch
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert.engine.writer import deal
from fsdp_convert.plan.plan import TensorFile
from tests.training.synthetic import write_dcp


@pytest.fixture(scope="module")
def state():
    generator = torch.Generator().manual_seed(0)
    return {
        "tall": torch.randn(3001, 1021, generator=generator),
        "one_long_row": torch.randn(2, 1_100_003, generator=generator),
        "experts": torch.randn(5, 701, 809, generator=generator).bfloat16(),
        "counts": torch.arange(7),
        "scalar": torch.tensor(2.5),
        "mask": torch.tensor([0.0, float("-inf")]),
    }


@pytest.mark.parametrize(("ranks", "threads"), [(1, 1), (3, 5), (37, None)])
def test_bands_join_to_the_saved_tensors_and_the_recorded_checksum(state, tmp_path, ranks, threads):
    write_dcp({"model": state}, tmp_path / "saved", ranks)
    fsdp_convert.convert(tmp_path / "saved", raw=True, output=tmp_path / "out", threads=threads)
    file = tmp_path / "out/model.safetensors"
    torch.testing.assert_close(load_file(file), state, rtol=0, atol=0)
    recorded = json.loads((tmp_path / "out/conversion.json").read_text())["files"]["model.safetensors"]
    assert recorded == {"size": file.stat().st_size, "crc32": f"{zlib.crc32(file.read_bytes()):08x}"}


@pytest.mark.parametrize("ranks", [2, 37])
@pytest.mark.parametrize("position", [0.1, 0.5, 0.8])
def test_a_flipped_bit_in_any_band_is_refused(state, tmp_path, ranks, position):
    write_dcp({"model": {"tall": state["tall"]}}, tmp_path / "saved", ranks)
    shard = tmp_path / "saved/__1_0.distcp"
    data = bytearray(shard.read_bytes())
    data[int(position * len(data))] ^= 0x40
    shard.write_bytes(data)
    with pytest.raises(fsdp_convert.CheckpointError, match=r"__1_0\.distcp"):
        fsdp_convert.convert(tmp_path / "saved", raw=True, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_files_are_dealt_by_bytes_each_to_one_rank():
    tensor_files = [TensorFile(f"file-{number}", size, (), b"") for number, size in enumerate([9, 1, 1, 4, 4, 1])]
    shares = deal(tensor_files, [0, 2])
    assert sorted(tensor_file.path for share in shares.values() for tensor_file in share) == [
        tensor_file.path for tensor_file in tensor_files
    ]
    assert {rank: sum(tensor_file.size for tensor_file in share) for rank, share in shares.items()} == {0: 10, 2: 10}
