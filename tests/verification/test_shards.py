"""Swapped, duplicated and foreign shard files, as the base and the files themselves show them."""

import itertools
import shutil

import pytest
import torch

import fsdp_convert
from fsdp_convert.errors import CheckpointError, ConversionError
from tests.skeleton.bench import Bench, said
from tests.training import models
from tests.training.assertions import assert_same_model
from tests.training.synthetic import by_rows, write_dcp, write_trainer_checkpoint
from tests.verification.outputs import convert, passed, saved_by_transformers, verify

EVEN = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 68, "num_key_value_heads": 2}


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def duplicate(first, second):
    shutil.copyfile(first, second)


def _files(folder):
    return sorted(folder.rglob("*.distcp"))


def _convert(bench, **options):
    return fsdp_convert.convert(bench.checkpoint, **{"base": bench.base, "output": bench.output} | options)


def _save(bench, state, world_size=4, **options):
    return _files(write_trainer_checkpoint(state, bench.checkpoint, world_size, **options))


@pytest.mark.parametrize("accident", [swap, duplicate])
@pytest.mark.parametrize("name", ["llama-full", "mixtral", "fsdp-tp", "neox-lora-train-save-state", "verl-lora"])
def test_no_accident_between_two_ranks_files_gives_a_wrong_model(case, tmp_path, name, accident):
    """Files that say which rows they hold can be swapped without harm."""
    made = case(name).copy(tmp_path)
    files = _files(made.shards) or sorted(made.checkpoint.rglob("model_world_size*"))
    saved = {file: file.read_bytes() for file in files}
    for number, pair in enumerate(itertools.combinations(files[:3], 2)):
        accident(*pair)
        try:
            convert(made, tmp_path / f"out-{number}", verify="tensors", merge=bool(made.lora), base=made.start)
        except CheckpointError:
            assert not (tmp_path / f"out-{number}").exists()
        else:
            assert_same_model(made, tmp_path / f"out-{number}", tolerance=1e-5)
        for file, data in saved.items():
            file.write_bytes(data)


def test_every_verb_refuses_swapped_shards_by_name(case, tmp_path):
    made = case("llama-full").copy(tmp_path)
    swap(*_files(made.shards)[:2])
    for verb in (
        lambda: convert(made, tmp_path / "out", dry_run=True),
        lambda: verify(made, saved_by_transformers(made, tmp_path)),
        lambda: fsdp_convert.prepare_resume(made.checkpoint, base=made.base, output=tmp_path / "resume"),
        lambda: fsdp_convert.load_model(made.checkpoint, base=made.base),
    ):
        with pytest.raises(ConversionError, match=r"__0_0\.distcp holds the rows of __1_0\.distcp, __1_0"):
            verb()


def _by_columns(key, shape, world_size):
    if len(shape) < 2:
        return by_rows(key, shape, world_size)
    return [(rank, starts[::-1], sizes[::-1]) for rank, starts, sizes in by_rows(key, shape[::-1], world_size)]


@pytest.mark.parametrize(("world_size", "cut"), [(2, by_rows), (4, _by_columns)])
def test_a_swap_is_found_where_no_file_is_left_in_place_and_where_columns_are_cut(tmp_path, world_size, cut):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    swap(*_save(bench, bench.train().state_dict(), world_size, cut=cut)[:2])
    with pytest.raises(CheckpointError, match="swapped or duplicated"):
        _convert(bench)


def test_a_swap_is_found_within_flat_parameters(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    flat = {"_flat_param": torch.cat([value.detach().flatten() for value in bench.train().parameters()])}
    files = _save(bench, flat)
    assert passed(_convert(bench))["base"] == "4 files like the base"
    swap(*files[1:3])
    with pytest.raises(CheckpointError, match=r"__1_0\.distcp holds the rows of __2_0\.distcp"):
        _convert(bench, overwrite=True)


def test_a_shard_of_another_run_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    other = models.randomized(models.llama(**EVEN), seed=1).state_dict()
    duplicate(
        _files(write_trainer_checkpoint(other, tmp_path / "other", 4))[2], _save(bench, bench.train().state_dict())[2]
    )
    with pytest.raises(CheckpointError, match=r"rows in __2_0\.distcp of .* are unlike"):
        _convert(bench)


def test_with_a_file_for_each_chunk_a_swap_between_two_tensors_names_the_files(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    files = _save(bench, bench.train().state_dict(), single_file_per_rank=False)
    first, second = [file for file in files if file.name.startswith("__1_") and 2500 < file.stat().st_size < 3000][:2]
    swap(first, second)
    warning = said(_convert(bench), "warning")
    assert first.name in warning and second.name in warning


def _whole_tensors(key, shape, world_size):
    """As Trainer saves an adapter: every rank has all of it, and each writes some of the tensors."""
    return [(int(key[-1]) % world_size, [0] * len(shape), shape)]


@pytest.mark.parametrize("cut", [by_rows, _whole_tensors])
def test_a_duplicated_file_is_refused_without_a_base(tmp_path, cut):
    write_dcp({f"weight{n}": torch.randn(8, 16) for n in range(4)}, tmp_path / "checkpoint", 2, cut=cut)
    duplicate(*_files(tmp_path))
    with pytest.raises(CheckpointError, match=r"__0_0\.distcp, __1_0\.distcp in .* hold the same values"):
        fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True)


def test_files_that_repeat_in_a_pattern_are_a_warning(tmp_path):
    write_dcp({name: torch.randn(4, 16).repeat(2, 1) for name in "ab"}, tmp_path / "checkpoint", 4)
    warning = said(fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True), "warning")
    assert all(f"__{rank}_0.distcp" in warning for rank in range(4))


@pytest.mark.parametrize("one_file", [True, False])
def test_chunks_that_are_equal_by_design_are_no_duplicates(tmp_path, one_file):
    tied, row = torch.randn(8, 16), torch.randn(1, 16)
    state = {"zeros": torch.zeros(8, 16), "ones": torch.ones(64), "rows": row.repeat(8, 1), "a": tied, "b": tied}
    write_dcp(state | {"experts": tied.repeat(4, 1, 1)}, tmp_path / "checkpoint", 2, single_file_per_rank=one_file)
    assert not fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True).notes
