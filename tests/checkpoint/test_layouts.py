"""Every trainer's layout gives back the model that was live."""

import argparse
import datetime
import json
import resource
from collections import OrderedDict
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

import fsdp_convert
from tests.checkpoint.reading import opened, read, weights
from tests.tensors.strategies import numbered, shapes, tilings
from tests.training import models, synthetic
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp, write_trainer_checkpoint


@pytest.mark.parametrize(
    ("name", "writer", "form"),
    [
        ("llama-full", "Trainer", "DCP"),
        ("llama-full-state-dict", "Trainer", "torch.save"),
        ("llama-per-rank-bin", "accelerate", "per-rank torch.save"),
        ("dcp-file-per-tensor", "PyTorch", "DCP"),
        ("dcp-threads", "PyTorch", "DCP"),
        ("dcp-safetensors", "PyTorch", "DCP (safetensors)"),
        ("dcp-zstd", "PyTorch", "DCP (zstd)"),
        ("dcp-no-collectives", "PyTorch", "DCP"),
        ("dcp-hf-writer", "PyTorch", "per-rank safetensors"),
        ("dcp-app-state", "PyTorch", "DCP"),
        ("hsdp", "PyTorch", "DCP"),
        ("fsdp-tp", "PyTorch", "DCP"),
        ("composer", "Composer", "DCP"),
        ("verl-tp", "verl", "per-rank torch.save"),
        ("cookbook-layout", "llama-cookbook", "DCP"),
        ("lightning-fabric", "Lightning", "DCP"),
        ("torchtitan-llama", "torchtitan", "DCP"),
        ("titan04-torch-checkpointing", "torchtitan", "per-rank torch.save"),
        ("olmo-core-olmo2", "OLMo-core", "DCP"),
        ("torchtune-llama", "torchtune", "DCP"),
        ("litgpt-llama", "LitGPT", "torch.save"),
        ("old-llama-full-state-dict", "Trainer", "torch.save"),
        ("old-llama-local-state-dict", "Trainer", "per-rank torch.save"),
        ("old-llama-per-rank-sharded-tensor", "verl", "per-rank torch.save"),
    ],
)
def test_a_real_save_is_recognised_and_converted_exactly(case, tmp_path, name, writer, form):
    saved = case(name)
    report = fsdp_convert.convert(
        saved.checkpoint, base=saved.base, output=tmp_path / "out", dtype="keep", verify="tensors"
    )
    assert_same_model(saved, tmp_path / "out")
    assert (report.source.writer, report.source.format) == (writer, form)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    models.llama().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained():
    return models.randomized(models.llama(), seed=1).state_dict()


def under(prefix, state):
    return OrderedDict((prefix + name, tensor) for name, tensor in state.items())


class Hyperparameters(dict):
    pass


def _optimizer():
    return {"state": {0: {"step": torch.tensor(3.0), "exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}


def _lightning_file(state, folder):
    checkpoint = {
        "epoch": 0,
        "global_step": 3,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": under("net.", state),
        "loops": {"fit_loop": {"state_dict": {}}},
        "callbacks": {"ModelCheckpoint{'monitor': 'val.loss'}": {"best_k_models": {"a.ckpt": torch.tensor(1.5)}}},
        "optimizer_states": [_optimizer()],
        "lr_schedulers": [{"last_epoch": 3}],
        "hyper_parameters": Hyperparameters(args=argparse.Namespace(lr=1.0), optimizer=torch.optim.AdamW),
    }
    torch.save(checkpoint, folder / "epoch=0-step=3.ckpt")


def _lightning_shards(state, folder):
    write_dcp({"state_dict": under("model.", state), "optimizer_0": _optimizer()}, folder / "epoch=0-step=3.ckpt")
    torch.save({"global_step": 3}, folder / "epoch=0-step=3.ckpt" / "meta.pt")


def _composer_file(state, folder):
    timestamp = {"Timestamp": {"batch": 3, "total_wct": datetime.timedelta(seconds=1)}}
    inner = {"model": under("model.", state), "optimizers": {"AdamW": _optimizer()}, "timestamp": timestamp}
    inner["metadata"] = {"torch": torch.__version__}
    rng = [{"torch": torch.get_rng_state(), "numpy": np.random.RandomState(0).get_state()}]
    for batch in (2, 3):
        torch.save({"state": inner if batch == 3 else {}, "rng": rng}, folder / f"ep0-ba{batch}-rank0.pt")
    (folder / "latest-rank0.pt").symlink_to("ep0-ba3-rank0.pt")


def _before_zip_files(state, folder):
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def _written_on_gpus(state, folder, write):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:5"):
        write(state, folder)
    assert any(b"cuda:5" in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def _whole_file(state, folder):
    torch.save(under("module.", state), folder / "pytorch_model_fsdp.bin")


def _views_of_one_storage(state, folder):
    flat = torch.cat([torch.zeros(3), *(tensor.t().flatten() for tensor in state.values())])
    pieces = flat[3:].split([tensor.numel() for tensor in state.values()])
    views = (piece.view(tensor.t().shape).t() for piece, tensor in zip(pieces, state.values()))
    torch.save({name: torch.nn.Parameter(view) for name, view in zip(state, views)}, folder / "pytorch_model_fsdp.bin")


def _indexed(state, folder, suffix):
    files = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.{suffix}" for index, name in enumerate(state)}
    for file in set(files.values()):
        part = {name: state[name] for name in state if files[name] == file}
        (torch.save if suffix == "bin" else save_file)(part, folder / file)
    (folder / f"pytorch_model.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))


WRITERS = {
    "Lightning's single file": _lightning_file,
    "Lightning's shards": _lightning_shards,
    "Composer's single files": _composer_file,
    "the format before zip": _before_zip_files,
    "a whole file from a GPU": partial(_written_on_gpus, write=_whole_file),
    "shards from GPUs": partial(_written_on_gpus, write=write_trainer_checkpoint),
    "transposed views of one storage": _views_of_one_storage,
    "indexed .bin files": partial(_indexed, suffix="bin"),
    "indexed safetensors": partial(_indexed, suffix="safetensors"),
    "accelerate 0.22's folder": lambda state, folder: write_dcp({"model": state}, folder / "pytorch_model_0"),
    "an unknown wrapper": lambda state, folder: write_dcp({"a": {"b": under("c._orig_mod.d.", state)}}, folder),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_layout_is_converted_exactly_and_with_no_warning(base, trained, tmp_path, write):
    (tmp_path / "saved").mkdir()
    write(trained, tmp_path / "saved")
    report = fsdp_convert.convert(tmp_path / "saved", base=base, output=tmp_path / "out", verify="tensors")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), trained)
    assert not (tmp_path / "out" / "extra").exists(), report.notes


@pytest.mark.fuzz
@given(shapes, st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]), st.data())
def test_random_tensors_are_rebuilt_from_random_boxes(tmp_path_factory, shape, dtype, data):
    whole = numbered(shape).to(dtype)
    # torch indexes chunks by their offsets, so an empty one cannot begin where another does.
    pieces = [box for box in data.draw(tilings(shape)) if box.numel]
    form = data.draw(st.sampled_from(SerializationFormat))
    chunks = [(rank, *box) for rank, box in enumerate(pieces)]
    folder = tmp_path_factory.mktemp("boxes")
    write_dcp({"weight": whole}, folder, len(pieces), cut=lambda *_: chunks, serialization_format=form)
    assert_same_tensors(read(folder), {"weight": whole})


def test_chunks_that_are_strided_views_of_larger_storages_are_read(tmp_path):
    stock_save = torch.save

    def save_as_view(tensor, stream):
        padded = torch.full((tensor.shape[1] + 2, tensor.shape[0] + 1), -1.0)
        stock_save(padded.t()[1:, 2:].copy_(tensor), stream)

    state = {"first": numbered((6, 4)), "second": -numbered((6, 4))}
    with mock.patch.object(torch, "save", save_as_view):
        write_dcp(state, tmp_path)
    assert_same_tensors(read(tmp_path), state)


def test_a_save_without_checksums_is_read_and_said_to_have_none(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        write_dcp(weights(), tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_tensors(read(tmp_path), weights())
    assert not opened(tmp_path)[0].has_checksums


def _allow_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


@pytest.mark.slow
def test_a_thousand_ranks_convert_with_64_files_open(cli, tmp_path):
    state = {"tall": numbered((1000, 2)), "short": numbered((3, 2))}
    write_dcp(state, tmp_path / "saved", 1024, cut=lambda *a: [c for c in synthetic.by_rows(*a) if c[2][0]])
    result = cli("saved", "--raw", "-o", "out", "--json", before=_allow_few_files).succeeded()
    assert result.json_lines()[0]["source"]["world_size"] == 1024
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), state)


def test_odd_paths_and_text_files_and_a_read_only_input_convert(base, trained, tmp_path):
    saved = write_trainer_checkpoint(trained, tmp_path / "mon modèle [v2] 100%" / "checkpoint-3")
    (saved / "trainer_state.json").write_bytes(b'\xef\xbb\xbf{\r\n"global_step": 30\r\n}\r\n')
    (saved / "train_params.yaml").write_bytes(f"\ufeffmodel_name: {base}\r\nlr: 1\r\n".encode())
    inputs = [saved, *saved.rglob("*")]
    for path in inputs:
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = {path: path.stat().st_mtime_ns for path in inputs}
    report = fsdp_convert.convert(saved.parent, output=tmp_path / "sortie é", verify="tensors")
    assert_same_tensors(tensors_on_disk(tmp_path / "sortie é"), trained)
    assert report.source.step == 30
    assert {path: path.stat().st_mtime_ns for path in [saved, *saved.rglob("*")]} == before


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    blobs, snapshot = write_dcp(weights(), tmp_path / "blobs"), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert_same_tensors(read(snapshot), weights())
