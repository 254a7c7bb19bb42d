"""Bad input is refused with its cause and the next step, and leaves nothing behind."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.errors import CheckpointError
from tests.checkpoint.reading import opened, read, weights
from tests.training import models
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
SHARDS = "saved/pytorch_model_fsdp_0"


def _flip_bit(folder, state):
    file = folder / SHARDS / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(state["lm_head.weight"][0].numpy().tobytes())] ^= 1
    file.write_bytes(data)


def _cut_shard(folder, _state):
    file = folder / SHARDS / "__1_0.distcp"
    file.write_bytes(file.read_bytes()[:-100])


def _lose_parameter(folder, state):
    write_trainer_checkpoint({name: state[name] for name in state if name != "model.norm.weight"}, folder / "saved")


def _empty_checkpoint(folder, _state):
    shutil.rmtree(folder / SHARDS)
    (folder / "saved" / "notes.txt").touch()


def _occupy_output(folder, _state):
    (folder / "out").mkdir()
    (folder / "out" / "config.json").write_text("{}")


DAMAGE = {
    "no such path": (lambda folder, _: shutil.rmtree(folder / "saved"), ["saved"]),
    "no checkpoint": (_empty_checkpoint, ["notes.txt"]),
    "missing shard": (lambda folder, _: (folder / SHARDS / "__1_0.distcp").unlink(), ["__1_0.distcp"]),
    "missing index": (lambda folder, _: (folder / SHARDS / ".metadata").unlink(), [".metadata"]),
    "truncated shard": (_cut_shard, ["__1_0.distcp"]),
    "flipped bit": (_flip_bit, ["__0_0.distcp", "lm_head.weight", "checksum"]),
    "missing parameter": (_lose_parameter, ["model.norm.weight", "--frozen-from-base"]),
    "wrong base": (lambda folder, _: models.llama(hidden_size=8).save_pretrained(folder / "base"), ["--base"]),
    "existing output": (_occupy_output, ["--overwrite"]),
}


def _snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("damage", "phrases"), DAMAGE.values(), ids=DAMAGE)
def test_bad_input_is_refused_and_nothing_changes(cli, tmp_path, damage, phrases):
    models.llama().save_pretrained(tmp_path / "base")
    state = models.randomized(models.llama(), seed=1).state_dict()
    write_trainer_checkpoint(state, tmp_path / "saved")
    damage(tmp_path, state)
    before = _snapshot(tmp_path)
    cli.inline("saved", "--base", "base", "-o", "out").refused(*phrases)
    assert _snapshot(tmp_path) == before


def _write_as(name, folder):
    if name.endswith((".distcp", ".metadata")):
        write_dcp(weights(), folder)
    else:
        (save_file if name.endswith(".safetensors") else torch.save)(weights(), folder / name)
    return folder / name


@pytest.mark.parametrize(
    "name", [".metadata", "__0_0.distcp", "__2_0.distcp", "model.safetensors", "pytorch_model.bin"]
)
@pytest.mark.parametrize(
    ("content", "phrase"),
    [(lambda _: POINTER, "Git LFS"), (bytes, "zero"), (lambda _: b"", "empty")],
    ids=["pointer", "zeros", "empty"],
)
def test_a_file_that_holds_no_data_is_called_what_it_is_before_any_tensor_is_read(tmp_path, name, content, phrase):
    file = _write_as(name, tmp_path)
    file.write_bytes(content(file.stat().st_size))
    with pytest.raises(CheckpointError, match=f"{name} .*{phrase}"):
        opened(tmp_path)


def test_a_missing_node_is_told_from_a_missing_file(tmp_path):
    write_dcp({"weight": torch.ones(32)}, tmp_path, 16)
    (tmp_path / "__15_0.distcp").unlink()
    with pytest.raises(CheckpointError, match=r"__15_0\.distcp"):
        opened(tmp_path)
    for rank in range(8, 15):
        (tmp_path / f"__{rank}_0.distcp").unlink()
    with pytest.raises(CheckpointError, match=r"8-15.*torchrun"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("name", "lost", "phrase"),
    [
        ("dcp-no-collectives", "__1.metadata", "__1.metadata"),
        ("dcp-no-collectives", "__2*", "ranks?"),
        ("dcp-hf-writer", "shard-00002-*", "shard-00002"),
        ("dcp-hf-writer", "shard-00003-*", r"shard-\*"),
        ("verl-tp", "actor/model_world_size_4_rank_2.pt", "rank_2"),
    ],
)
def test_a_lost_rank_of_any_layout_is_refused(case, tmp_path, name, lost, phrase):
    saved = case(name).copy(tmp_path)
    for file in saved.checkpoint.glob(lost):
        file.unlink()
    with pytest.raises(fsdp_convert.ConversionError, match=phrase):
        fsdp_convert.convert(saved.checkpoint, base=saved.base, output=tmp_path / "out")


def test_a_rank_file_that_was_copied_over_another_is_named(case, tmp_path):
    folder = shutil.copytree(case("verl-full").checkpoint, tmp_path / "copy")
    first, second, *_ = sorted(folder.rglob("model_world_size_*"))
    second.unlink()
    shutil.copyfile(first, second)
    with pytest.raises(CheckpointError, match=f"{first.name}.*{second.name}"):
        read(folder)


def test_a_lost_part_of_a_whole_model_is_refused_with_or_without_its_index(tmp_path):
    save_file(weights(), tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(CheckpointError, match="model-00002-of-00002"):
        opened(tmp_path)
    listed = dict.fromkeys([*weights(), "head.weight"], "model-00001-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(CheckpointError, match=r"head\.weight"):
        opened(tmp_path)


def test_rank_files_of_two_saves_are_refused(tmp_path):
    for name in ("1_rank_0", "2_rank_0", "2_rank_1"):
        torch.save(weights(), tmp_path / f"model_world_size_{name}.pt")
    with pytest.raises(CheckpointError, match=r"world_size_1.*world_size_2"):
        opened(tmp_path)


def test_a_shard_of_a_save_with_other_shapes_is_refused(tmp_path):
    ours = write_dcp({"weight": torch.ones(6, 4)}, tmp_path / "ours")
    theirs = write_dcp({"weight": torch.ones(12, 2)}, tmp_path / "theirs")
    (theirs / "__1_0.distcp").replace(ours / "__1_0.distcp")
    with pytest.raises(CheckpointError, match="__1_0"):
        read(ours)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (["iter_0000100/mp_rank_00/model_optim_rng.pt"], "Megatron.*Bridge"),
        (["iter_0000100/common.pt", "iter_0000100/output_layer.weight/.zarray"], "Megatron"),
        (["100/_CHECKPOINT_METADATA"], "JAX.*Orbax"),
        (["model.gguf"], "GGUF"),
        (["consolidated.00.pth"], "convert_llama_weights_to_hf"),
        (["rank-00000000-of-00000008.pth"], "XLA"),
    ],
)
def test_a_foreign_checkpoint_is_named_with_its_tool(tmp_path, files, phrase):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps({}))
    for path in (tmp_path, tmp_path / files[-1]):
        with pytest.raises(CheckpointError, match=phrase):
            opened(path)


def test_a_tensor_without_dense_values_is_named(tmp_path):
    torch.save(weights() | {"head.weight": torch.ones(2, device="meta")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"head\.weight.*meta"):
        opened(tmp_path)
