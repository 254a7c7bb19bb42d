"""Zeroed disk blocks in a format without checksums, and the zeros that sound models have."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.errors import CheckpointError
from tests.skeleton.bench import Bench
from tests.training import models


def _unchecksummed(tmp_path, change=lambda state: None):
    """A checkpoint of one safetensors file, and a function that converts it."""
    bench = Bench(tmp_path).publish(models.llama(hidden_size=40, intermediate_size=1100, num_hidden_layers=1))
    change(state := bench.train().state_dict())
    bench.checkpoint.mkdir(parents=True)
    save_file(state, file := bench.checkpoint / "model.safetensors")
    options = {"base": bench.base, "output": bench.output, "verify": "tensors"}
    return file, partial(fsdp_convert.convert, bench.checkpoint, **options)


@pytest.mark.parametrize(("block", "count"), [(2, 1), (3, 1), (50, 1), (60, 70), (-1, 1)])
def test_zeroed_disk_blocks_are_refused_where_no_checksum_shows_them(tmp_path, block, count):
    file, convert = _unchecksummed(tmp_path)
    data = bytearray(file.read_bytes())
    start = range(0, len(data), 4096)[block]
    data[start : start + 4096 * count] = bytes(min(4096 * count, len(data) - start))
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"{file}.*{start:,}.*--skip-check zeroed-blocks"):
        convert()
    assert convert(skip_check="zeroed-blocks").status == "written"


def test_pruned_rows_and_columns_are_no_zeroed_blocks(tmp_path):
    def prune(state):
        state["model.layers.0.mlp.up_proj.weight"].view(-1, 275, 40)[:, 19:] = 0
        state["model.layers.0.mlp.gate_proj.weight"].mul_(torch.rand(1100, 40) < 0.1)
        state["model.layers.0.mlp.down_proj.weight"][:, 76:] = 0

    assert _unchecksummed(tmp_path, prune)[1]().status == "written"
