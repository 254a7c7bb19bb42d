"""Checkpoints are untrusted: no pickle runs, no path leaves the folder, and any damage is exact or refused."""

import contextlib
import json
import os
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

import fsdp_convert
from fsdp_convert.errors import CheckpointError, ConversionError
from tests.checkpoint.reading import opened, read, weights
from tests.checkpoint.test_meshes import save_ranks, shard_of
from tests.training.assertions import assert_same_tensors
from tests.training.synthetic import write_dcp


class Touch:
    """Unpickling this in the ordinary way makes a file."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


class MakeFolder(Touch):
    def __reduce__(self):
        return os.mkdir, (str(self.file),)


@pytest.fixture(params=[Touch, MakeFolder])
def payload(request, tmp_path):
    """An object that leaves a trace if its pickle is run. The test fails if it was."""
    trace = tmp_path / "trace"
    yield request.param(trace)
    assert not trace.exists()
    pickle.loads(pickle.dumps(request.param(trace)))
    assert trace.exists()


def test_a_pickle_in_place_of_the_metadata_is_not_run(tmp_path, payload):
    (write_dcp(weights(), tmp_path / "saved") / ".metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(CheckpointError, match=r"\.metadata"):
        opened(tmp_path / "saved")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_among_the_weights_is_refused_and_one_beside_them_is_left_unread(tmp_path, payload, is_zip):
    save = partial(torch.save, f=tmp_path / "saved.pt", _use_new_zipfile_serialization=is_zip)
    save({"model": weights(), "args": payload})
    assert_same_tensors(read(tmp_path / "saved.pt"), weights())
    save({"model": weights() | {"head.weight": payload}})
    with pytest.raises(CheckpointError, match=r"head\.weight"):
        read(tmp_path / "saved.pt")


def test_a_pickle_in_the_optimizers_state_is_not_run(tmp_path, payload):
    optimizer = {"state": {"embed.weight": {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": payload}]}
    write_dcp({"model": weights(), "optimizer": optimizer}, tmp_path / "saved")
    assert "problem" in fsdp_convert.inspect(tmp_path / "saved").optimizer


@contextlib.contextmanager
def edited_metadata(folder: Path):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("route", ["../other/{name}", "{root}/other/{name}", "inner/../../other/{name}"])
def test_no_index_leads_out_of_its_folder(tmp_path, route):
    saved, _ = (write_dcp(weights(), tmp_path / name) for name in ("saved", "other"))
    with edited_metadata(saved) as metadata:
        for blob in metadata.storage_data.values():
            blob.relative_path = route.format(root=tmp_path, name=blob.relative_path)
    with pytest.raises(CheckpointError, match=r"\.metadata.*other/"):
        opened(saved)
    save_file(weights(), tmp_path / "other" / "model.safetensors")
    (tmp_path / "indexed").mkdir()
    listed = dict.fromkeys(weights(), route.format(root=tmp_path, name="model.safetensors"))
    (tmp_path / "indexed" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(CheckpointError, match=r"index\.json.*other/"):
        opened(tmp_path / "indexed")


@pytest.mark.parametrize("shape", [(1 << 30,), (1 << 60,), (1 << 40, 1 << 40), (1,) * 40])
def test_a_shape_that_the_files_cannot_back_is_refused_at_once(tmp_path, shape):
    with edited_metadata(write_dcp({"weight": torch.ones(4)}, tmp_path, 1)) as metadata:
        entry = metadata.state_dict_metadata["weight"]
        entry.size = entry.chunks[0].sizes = torch.Size(shape)
    with pytest.raises(CheckpointError, match=tmp_path.name):
        opened(tmp_path)


def test_a_broadcast_view_cannot_fill_the_disk(tmp_path):
    torch.save({"weight": torch.ones(1).expand(1 << 20, 1 << 20)}, tmp_path / "saved.pt")
    with pytest.raises(CheckpointError, match=r"saved\.pt"):
        opened(tmp_path / "saved.pt")


@pytest.mark.parametrize(
    "data",
    [b"\x80\x04]r\xff\xff\xff\x7f.", b"\x80\x04\x8e" + (1 << 45).to_bytes(8, "little") + b".", b"\x80\x04\x82\x01."],
    ids=["memo index", "length", "extension code"],
)
def test_a_pickle_cannot_claim_more_than_its_size(tmp_path, data):
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"\.metadata"):
        opened(tmp_path)


def test_a_state_dict_that_holds_itself_is_refused(tmp_path):
    state = weights()
    state["again"] = state
    torch.save(state, tmp_path / "saved.pt")
    with pytest.raises(CheckpointError, match=r"saved\.pt"):
        opened(tmp_path / "saved.pt")


def test_a_value_that_repeats_itself_exponentially_is_refused(tmp_path):
    value = [1]
    for _ in range(30):
        value = [value, value]
    torch.save({"model": weights(), "state": {}, "param_groups": [{"lr": value}]}, tmp_path / "saved.pt")
    assert "problem" in fsdp_convert.inspect(tmp_path / "saved.pt").optimizer


def test_a_file_name_cannot_claim_endless_ranks(tmp_path):
    torch.save(weights(), tmp_path / f"model_world_size_{10**15}_rank_0.pt")
    with pytest.raises(CheckpointError, match="ranks"):
        opened(tmp_path)


def _rank_files(state, folder):
    save_ranks(folder, (2, 2), lambda mesh: shard_of(state["weight"], mesh, [0, 0], [1, 0]))


# Each with the file to damage, and whether a checksum covers the values.
TARGETS = {
    "metadata": (write_dcp, ".metadata", True),
    "blobs": (write_dcp, "__1_0.distcp", True),
    "zstd blobs": (partial(write_dcp, _extensions=[ZStandard()]), "__1_0.distcp", True),
    "safetensors blobs": (
        partial(write_dcp, serialization_format=SerializationFormat.SAFETENSORS),
        "__1_0.distcp",
        False,
    ),
    "torch.save": (lambda state, folder: torch.save(state, folder / "model.bin"), "model.bin", True),
    "rank files": (_rank_files, "pytorch_model_fsdp_0_rank1.bin", True),
    "safetensors": (lambda state, folder: save_file(state, folder / "model.safetensors"), "model.safetensors", False),
}


@st.composite
def mutations(draw, data: bytes, end: int) -> bytes:
    """Damage that begins before `end`."""
    at = draw(st.randoms(use_true_random=True)).randrange(end)
    length = min(draw(st.sampled_from([1, 2, 8, 64])), end - at)
    kind = draw(st.sampled_from(["flip", "flip", "flip", "overwrite", "zero", "delete", "insert", "cut"]))
    middle = {
        "flip": bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 : at + length],
        "overwrite": draw(st.binary(min_size=length, max_size=length)),
        "zero": bytes(length),
        "delete": b"",
        "insert": data[at : at + length] * 2,
    }
    return data[:at] if kind == "cut" else data[:at] + middle[kind] + data[at + length :]


@pytest.fixture(scope="module", params=TARGETS)
def target(request, tmp_path_factory):
    write, name, has_checksums = TARGETS[request.param]
    state = {"weight": weights()["embed.weight"]} if write is _rank_files else weights()
    write(state, folder := tmp_path_factory.mktemp("target"))
    data = (folder / name).read_bytes()
    return state, folder / name, data, len(data) if has_checksums else 8 + int.from_bytes(data[:8], "little")


@pytest.mark.fuzz
@settings(max_examples=4 * settings().max_examples)
@given(st.data())
def test_a_mutated_file_is_read_exactly_or_refused(target, data):
    state, file, original, end = target
    file.write_bytes(data.draw(mutations(original, end)))
    try:
        found = read(file.parent)
    except ConversionError:
        return
    # Names have no checksum in .metadata or a safetensors header. A changed one shows against the base.
    assert len(found) == len(state)
    for name, tensor in found.items():
        candidates = [state[name]] if name in state else [state[lost] for lost in state.keys() - found.keys()]
        assert any(tensor.dtype == other.dtype and torch.equal(tensor, other) for other in candidates), name
