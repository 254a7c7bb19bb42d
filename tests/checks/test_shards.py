"""Swapped, duplicated and foreign shard files, as the base and the files themselves show them."""

import itertools
import shutil
import zlib

import peft
import pytest
import torch

import fsdp_convert
from fsdp_convert.checks.sample import BaseSample
from fsdp_convert.errors import CheckpointError, ConversionError, ModelError
from tests.checks.outputs import convert, passed, saved_by_transformers, verify
from tests.skeleton.bench import Bench, said
from tests.training import models
from tests.training.assertions import assert_same_model
from tests.training.synthetic import by_rows, write_dcp, write_trainer_checkpoint

EVEN = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 68, "num_key_value_heads": 2}
FIRST_TWO = r"__0_0\.distcp, __1_0\.distcp"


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


@pytest.mark.sampled(5)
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
        with pytest.raises(ConversionError, match=FIRST_TWO):
            verb()


def _by_columns(key, shape, world_size):
    if len(shape) < 2:
        return by_rows(key, shape, world_size)
    return [(rank, starts[::-1], sizes[::-1]) for rank, starts, sizes in by_rows(key, shape[::-1], world_size)]


@pytest.mark.parametrize(("world_size", "cut"), [(2, by_rows), (4, _by_columns)])
def test_a_swap_is_found_where_no_file_is_left_in_place_and_where_columns_are_cut(tmp_path, world_size, cut):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    swap(*_save(bench, bench.train().state_dict(), world_size, cut=cut)[:2])
    with pytest.raises(CheckpointError, match=FIRST_TWO):
        _convert(bench)


def test_a_swap_is_found_within_flat_parameters(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    flat = {"_flat_param": torch.cat([value.detach().flatten() for value in bench.train().parameters()])}
    files = _save(bench, flat)
    assert "base" in passed(_convert(bench))
    swap(*files[1:3])
    with pytest.raises(CheckpointError, match=r"__1_0\.distcp, __2_0\.distcp"):
        _convert(bench, overwrite=True)


def _take_rank_2_from(state, files, tmp_path, **options):
    duplicate(_files(write_trainer_checkpoint(state, tmp_path / "other", len(files), **options))[2], files[2])


def _assert_only_rank_2_is_refused(bench, **options):
    with pytest.raises(CheckpointError, match=r"__2_0\.distcp.*--skip-check shards") as refusal:
        _convert(bench, **options)
    assert str(refusal.value).count(".distcp") == 1


def test_a_shard_of_another_run_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    other = models.randomized(models.llama(**EVEN), seed=1).state_dict()
    _take_rank_2_from(other, _save(bench, bench.train().state_dict()), tmp_path)
    _assert_only_rank_2_is_refused(bench)


@pytest.mark.parametrize(("progress", "trained"), [(0, ""), (0.85, ""), (1.2, ""), (0.7, "layers.1.mlp")])
def test_a_shard_of_another_step_is_refused_also_beside_frozen_weights(tmp_path, progress, trained):
    bench = Bench(tmp_path).publish(base := models.llama(**EVEN))
    end = bench.train().state_dict()

    def step(progress):
        return {name: t.lerp(end[name], progress * (trained in name)) for name, t in base.state_dict().items()}

    _take_rank_2_from(step(progress), _save(bench, step(1)), tmp_path)
    _assert_only_rank_2_is_refused(bench)


def test_a_file_whose_sampled_rows_happen_to_have_moved_further_is_sampled_again(tmp_path, monkeypatch):
    bench = Bench(tmp_path).publish(base := models.llama(hidden_size=128, intermediate_size=256, num_hidden_layers=2))
    state = {name: tensor + 0.002 * torch.randn_like(tensor) for name, tensor in base.state_dict().items()}
    files, samples, draw = _save(bench, state), [], BaseSample.draw
    monkeypatch.setattr(BaseSample, "draw", lambda sample: samples.append(sample) or draw(sample))
    _convert(bench, dry_run=True)
    for window in (window for window in samples[0].windows if window.file.name == files[2].name):
        state[window.name][window.box.slices] += 0.15 * (window.trained - window.base)
    shutil.rmtree(bench.checkpoint)
    _save(bench, state)
    _convert(bench, dry_run=True, strict=True)
    monkeypatch.setattr(BaseSample, "draw_again", lambda sample, files: sample.windows)
    _assert_only_rank_2_is_refused(bench)


def test_among_many_ranks_rows_that_move_more_in_every_layer_are_sound_and_an_untrained_file_is_not(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 4}
    bench = Bench(tmp_path).publish(base := models.llama(**sizes, num_attention_heads=4))
    torch.manual_seed(0)
    start, paces = base.state_dict(), (0.2 * torch.randn(64, 1)).exp()
    state = {name: t + 0.002 * paces * torch.randn_like(t) if "proj" in name else t for name, t in start.items()}
    files = _save(bench, state, 64)
    _convert(bench, dry_run=True, strict=True)
    other = write_trainer_checkpoint(start, tmp_path / "other", 64)
    duplicate(next(other.rglob("__2_0.distcp")), files[0].with_name("__2_0.distcp"))
    _assert_only_rank_2_is_refused(bench)


def test_a_skipped_check_is_recorded_and_stays_skipped_when_the_output_is_verified(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    swap(*_save(bench, bench.train().state_dict())[:2])
    assert "base" not in passed(_convert(bench, skip_check="shards"))
    assert bench.written("conversion.json")["options"]["skip_check"] == ["shards"]
    assert fsdp_convert.verify(bench.output, against=bench.checkpoint).checks
    assert fsdp_convert.load_model(bench.checkpoint, base=bench.base, skip_check="shards")


def _by_stages(key, shape, world_size):
    """Two stages of a pipeline, each sharded over two ranks."""
    return [(rank + 2 * ("layers.1." in key), *box) for rank, *box in by_rows(key, shape, 2)]


def test_stages_of_a_pipeline_may_have_moved_unequally(tmp_path):
    bench = Bench(tmp_path).publish(base := models.llama(**EVEN))
    end = bench.train().state_dict()
    state = {name: t.lerp(end[name], 1.0 if "layers.1." in name else 0.2) for name, t in base.state_dict().items()}
    _save(bench, state, cut=_by_stages)
    assert _convert(bench, strict=True, dry_run=True).status == "planned"


def _adapter(bench, **config):
    """The state of an adapter on every linear layer, in which `lora_B` has moved."""
    torch.manual_seed(0)
    base = bench.base_class.from_pretrained(bench.base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", **config))
    state = peft.get_peft_model_state_dict(model)
    return {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in state.items()}


def _dealt_out(key, shape, world_size):
    """Whole tensors, with each layer's in several files."""
    return [(zlib.crc32(key.encode()) % world_size, [0] * len(shape), shape)]


@pytest.mark.parametrize("cut", [by_rows, _dealt_out])
def test_the_size_of_lora_b_shows_an_adapters_shard_of_another_step(tmp_path, cut):
    bench = Bench(tmp_path).publish(models.llama(**EVEN, num_hidden_layers=6))
    files = _save(bench, state := _adapter(bench), cut=cut)
    assert _convert(bench, lora_alpha=8, strict=True, dry_run=True).status == "planned"
    _take_rank_2_from({name: 0.7 * t if "lora_B" in name else t for name, t in state.items()}, files, tmp_path, cut=cut)
    _assert_only_rank_2_is_refused(bench, lora_alpha=8)


def test_the_largest_values_show_a_foreign_shard_in_an_adapter_of_few_tensors(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    state = {name: t for name, t in _adapter(bench).items() if "q_proj" in name or "v_proj" in name}
    state = {
        name: 0.02 * t.sign() if "lora_B" in name else t for name, t in state.items()
    }  # as after Adam's first step
    turns = {f"model.{name}": turn for turn, name in enumerate(state)}

    def in_turn(key, shape, world_size):
        return [(turns[key] % 3, [0] * len(shape), shape)]

    files = _save(bench, state, cut=in_turn)
    assert _convert(bench, lora_alpha=8, strict=True, dry_run=True).status == "planned"
    later = {name: t + t.std() * torch.randn_like(t) for name, t in state.items()}
    _take_rank_2_from(later, files, tmp_path, cut=in_turn)
    _assert_only_rank_2_is_refused(bench, lora_alpha=8)


def test_doras_magnitudes_identify_its_base(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    _save(bench, _adapter(bench, use_dora=True))
    assert _convert(bench, lora_alpha=8, strict=True, dry_run=True).status == "planned"
    bench.replace_base_weights(models.randomized(models.llama(**EVEN), seed=1).state_dict())
    with pytest.raises(ModelError, match="--skip-check dora-base"):
        _convert(bench, lora_alpha=8, merge=True)
    assert _convert(bench, lora_alpha=8, skip_check="dora-base", dry_run=True).status == "planned"


def test_with_a_file_for_each_chunk_a_swap_between_two_tensors_names_the_files(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**EVEN))
    files = _save(bench, bench.train().state_dict(), single_file_per_rank=False)
    first, second = [file for file in files if file.name.startswith("__1_") and 2500 < file.stat().st_size < 3000][:2]
    swap(first, second)
    with pytest.raises(CheckpointError) as refusal:
        _convert(bench)
    assert first.name in str(refusal.value) and second.name in str(refusal.value)


def _whole_tensors(key, shape, world_size):
    """As Trainer saves an adapter: every rank has all of it, and each writes some of the tensors."""
    return [(int(key[-1]) % world_size, [0] * len(shape), shape)]


@pytest.mark.parametrize("cut", [by_rows, _whole_tensors])
def test_a_duplicated_file_is_refused_without_a_base(tmp_path, cut):
    write_dcp({f"weight{n}": torch.randn(8, 16) for n in range(4)}, tmp_path / "checkpoint", 2, cut=cut)
    duplicate(*_files(tmp_path))
    with pytest.raises(CheckpointError, match=f"{FIRST_TWO}.*--skip-check duplicates"):
        fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True)


def test_files_that_repeat_in_a_pattern_are_a_warning(tmp_path):
    write_dcp({name: torch.randn(4, 16).repeat(2, 1) for name in "ab"}, tmp_path / "checkpoint", 4)
    warning = said(fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True), "warning")
    assert "__0_0.distcp, __2_0.distcp" in warning


@pytest.mark.parametrize("one_file", [True, False])
def test_chunks_that_are_equal_by_design_are_no_duplicates(tmp_path, one_file):
    tied, row = torch.randn(8, 16), torch.randn(1, 16)
    state = {"zeros": torch.zeros(8, 16), "ones": torch.ones(64), "rows": row.repeat(8, 1), "a": tied, "b": tied}
    write_dcp(state | {"experts": tied.repeat(4, 1, 1)}, tmp_path / "checkpoint", 2, single_file_per_rank=one_file)
    assert not fsdp_convert.convert(tmp_path / "checkpoint", output=tmp_path / "out", raw=True).notes
