"""Checkpoints that DeepSpeed wrote, against the masters and moments that its running optimizer held.

`make test-trainers` makes them afresh, and names their folder in TRAINER_SAVES.
"""

import json
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.formats.deepspeed_saves import ALPHA, DECAY, REFUSED, RELEASES
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk

ARCHIVES = Path(os.environ.get("TRAINER_SAVES") or Path(__file__).parents[1] / "fixtures" / "trainers")
CASES = {f"{release}/{name}": case for release, cases in RELEASES.items() for name, case in cases.items()}
MODELS = [name for name, case in CASES.items() if not case.lora and case.parallel not in REFUSED]
EXACT = {"dtype": "float32", "verify": "tensors"}


@pytest.fixture(scope="module")
def saves(tmp_path_factory) -> Path:
    root = tmp_path_factory.mktemp("deepspeed")
    for release in RELEASES:
        with tarfile.open(ARCHIVES / f"deepspeed-{release}.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Early 3.10 and 3.11 have no filters.
            archive.extractall(root / release)
    return root


@pytest.fixture
def copy(saves, tmp_path):
    return lambda name: shutil.copytree(saves / "0.20.4" / name, tmp_path / name)


def convert(case: Path, output: Path, path: str = "run", **options):
    return fsdp_convert.convert(case / path, base=case / "base", output=output, **EXACT | options)


def masters(case: Path) -> dict[str, torch.Tensor]:
    return {name: value for name, value in load_file(case / "truth.safetensors").items() if "exp_avg" not in name}


def trained_model(case: Path) -> dict[str, torch.Tensor]:
    return tensors_on_disk(case / "base") | masters(case)


def rank_file(case: Path, rank: int, step: int = 3, kind: str = "optim") -> Path:
    (file,) = case.glob(f"run/global_step{step}/*zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")
    return file


def rewrite(files: Iterable[Path], change: Callable[[str, bytes], tuple[str, bytes]]) -> None:
    """Change the name and the bytes of each member of these zips."""
    for file in files:
        with zipfile.ZipFile(file) as archive:
            members = [change(name, archive.read(name)) for name in archive.namelist()]
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members:
                archive.writestr(name, data)


def as_trainer_step(case: Path, name: str) -> Path:
    """Arrange the last save as Trainer does, with the rounded copy that it leaves."""
    step = case / "trainer" / name
    shutil.copytree(case / "run", step, ignore=shutil.ignore_patterns("global_step1", "global_step2"))
    shutil.copy(case / "base/config.json", step)
    save_file({key: value.bfloat16() for key, value in trained_model(case).items()}, step / "model.safetensors")
    (step / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    return step


@pytest.mark.parametrize("name", MODELS)
def test_the_output_holds_the_masters_and_the_frozen_weights(saves, name, tmp_path):
    report = convert(saves / name, tmp_path / "out")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), trained_model(saves / name))
    assert not codes(report, "warning") and report.source.writer == "DeepSpeed"


@pytest.mark.parametrize("name", [name for name in MODELS if "elastic" not in name])
def test_the_optimizer_is_resumed_by_name(saves, name, tmp_path):
    case, out = saves / name, tmp_path / "out"
    fsdp_convert.prepare_resume(case / "run", base=case / "base", output=out, target="fsdp")
    saved, truth = torch.load(out / "optimizer.bin"), load_file(case / "truth.safetensors")
    moments = {f"{key}.exp_avg": slots["exp_avg"] for key, slots in saved["state"].items()}
    assert_same_tensors(moments, {key: value for key, value in truth.items() if "exp_avg" in key})
    primed = name in ("0.20.4/stage0-bf16", "0.20.4/stage0-fp16-fused")  # these take a step when they are made
    assert {float(slots["step"]) for slots in saved["state"].values()} == {CASES[name].steps + primed}
    decays = {key: group["weight_decay"] for group in saved["param_groups"] for key in group["params"]}
    assert decays == {key: DECAY * (value.ndim - 1) for key, value in masters(case).items()}


def test_an_elastic_checkpoint_has_no_groups_to_resume_with(saves, tmp_path):
    case = saves / "0.20.4/stage2-elastic"
    with pytest.raises(CheckpointError, match="--weights-only"):
        fsdp_convert.prepare_resume(case / "run", base=case / "base", output=tmp_path / "out", target="fsdp")


@pytest.mark.parametrize("name", ["stage2-lora", "stage3-lora"])
def test_an_adapter_is_written_and_merged_from_its_masters(saves, name, tmp_path):
    case = saves / "0.20.4" / name
    factors = {key.replace(".default", ""): value for key, value in masters(case).items()}
    convert(case, tmp_path / "adapter", lora_alpha=ALPHA)
    assert_same_tensors(tensors_on_disk(tmp_path / "adapter"), factors)
    convert(case, tmp_path / "merged", lora_alpha=ALPHA, merge=True)
    expected = tensors_on_disk(case / "base")
    for key in (key for key in factors if "lora_A" in key):
        update = factors[key.replace("lora_A", "lora_B")] @ factors[key] * ALPHA / len(factors[key])
        expected[key.removeprefix("base_model.model.").replace(".lora_A", "")] += update
    assert_same_tensors(tensors_on_disk(tmp_path / "merged"), expected, tolerance=1e-6)


@pytest.mark.parametrize("step", ["checkpoint-3", "renamed"])
def test_any_part_of_a_trainers_step_gives_the_masters(copy, step, tmp_path):
    case = copy("stage2")
    folder = as_trainer_step(case, step)
    for path in [folder.parent, folder, folder / "latest", folder / "global_step3", *folder.glob("global_step3/*")]:
        source = fsdp_convert.inspect(path).source
        assert (source.path, source.writer, source.dtype, source.world_size) == (str(folder), "Trainer", "float32", 3)
    convert(case, tmp_path / "out", f"trainer/{step}", strict=True, verify="full")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), trained_model(case))


@pytest.mark.parametrize("tag", ["pytorch_model", "checkpoint", "final"])
def test_a_save_under_another_tag_is_the_one_model_of_its_folder(copy, tag):
    run = copy("stage1-aligned") / "run"
    (run / "global_step1").rename(run / tag)
    (run / "latest").write_text(tag)
    for path in (run, run / tag, run / tag / "mp_rank_00_model_states.pt"):
        report = fsdp_convert.inspect(path)
        assert report.complete and report.source.path == str(run) and "other-models" not in codes(report)


def test_latest_says_which_save_has_finished(copy):
    case = copy("stage3")
    (case / "run/latest").write_text("global_step2")
    assert [step.complete for step in fsdp_convert.inspect(case / "run").run] == [True, True, False]
    step = as_trainer_step(case, "checkpoint-3")
    (step / "latest").unlink()
    (step / "trainer_state.json").unlink()
    assert fsdp_convert.inspect(step).complete  # as a run with save_latest=False leaves it
    as_trainer_step(case, "checkpoint-2")
    assert "latest" in fsdp_convert.inspect(step).problem


def test_a_last_save_into_the_run_folder_does_not_hide_its_steps(copy):
    """Trainer's `save_model` makes one at stage 3, unless it gathers the weights."""
    case = copy("stage3")
    step = as_trainer_step(case, "checkpoint-3")
    run = shutil.copytree(step, step.parent, dirs_exist_ok=True)
    assert fsdp_convert.inspect(run, step=3).source.path == str(step)
    as_trainer_step(case, "checkpoint-5")  # training went on, and the run's own `latest` fell behind
    report = fsdp_convert.inspect(run)
    assert (report.source.name, codes(report, "warning")) == ("checkpoint-5", {"run-has-weights"})
    assert fsdp_convert.inspect(run / "global_step3").source.path == str(run)


@pytest.mark.parametrize(("stage", "member"), [(2, b"gradients"), (3, b"weights")])
def test_a_stage_that_early_python_3_11_pickled_by_name_is_read(copy, stage, member):
    """Those releases write `getattr(ZeroStageEnum, name)` for `ZeroStageEnum(value)`."""
    case = copy(f"stage{stage}")
    by_value = re.compile(rb"(c[\w.]+\nZeroStageEnum\n(?:q.|r....))K.\x85", re.DOTALL)
    by_name = b"c__builtin__\ngetattr\n%bX" + len(member).to_bytes(4, "little") + member + b"\x86"

    def respell(name: str, data: bytes) -> tuple[str, bytes]:
        if name.endswith("data.pkl"):
            data, count = by_value.subn(lambda found: by_name % found[1], data)
            assert count == 1
        return name, data

    rewrite(case.glob("run/*/*optim_states.pt"), respell)
    assert fsdp_convert.inspect(case / "run").source.format == f"ZeRO-{stage}"


def flip_a_bit(case: Path) -> None:
    file = rank_file(case, 1)
    data = bytearray(file.read_bytes())
    rows = (row.numpy().tobytes() for tensor in masters(case).values() if tensor.ndim == 2 for row in tensor)
    data[next(data.index(row) for row in rows if row in data)] ^= 1
    file.write_bytes(data)


def swap(case: Path, step: int = 3, kind: str = "optim") -> None:
    first, second = rank_file(case, 0, step, kind), rank_file(case, 1, step, kind)
    data = first.read_bytes()
    shutil.copy(second, first)
    second.write_bytes(data)


ACCIDENTS = {
    "missing": lambda case: rank_file(case, 1).unlink(),
    "truncated": lambda case: os.truncate(rank_file(case, 1), 5000),
    "corrupt": flip_a_bit,
    "copied": lambda case: shutil.copy(rank_file(case, 0), rank_file(case, 1)),
    "stale": lambda case: shutil.copy(rank_file(case, 1, step=2), rank_file(case, 1)),
    "swapped": swap,
}


def forget_names(case: Path) -> None:
    """Leave the files as torch writes them to a stream, or to a path that is not ASCII."""
    rewrite(case.glob("run/*/*.pt"), lambda name, data: (f"archive/{name.partition('/')[2]}", data))


@pytest.mark.parametrize("kind", ["optim", "model"])
def test_swapped_files_are_refused_without_a_base(copy, kind):
    swap(case := copy("stage3-11-ranks"), 1, kind)
    assert f"zero_pp_rank_1_mp_rank_00_{kind}_states" in fsdp_convert.inspect(case / "run").problem


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize("name", ["stage2", "stage3"])
def test_a_bad_rank_file_is_named(copy, name, accident, tmp_path):
    forget_names(case := copy(name))
    ACCIDENTS[accident](case)
    rank = "[01]" if accident == "swapped" else "1"
    with pytest.raises(CheckpointError, match=f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states"):
        convert(case, tmp_path / "out", "run/global_step3")
    assert not (tmp_path / "out").exists()


def test_without_any_rank_file_only_stage_3_has_no_weights(copy, tmp_path):
    whole, partitioned = copy("stage2"), copy("stage3")
    for file in tmp_path.glob("*/run/*/*optim_states.pt"):
        file.unlink()
    assert "no-master-weights" in codes(convert(whole, tmp_path / "out"))
    rounded = {key: value.bfloat16().float() for key, value in trained_model(whole).items()}
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), rounded)
    with pytest.raises(CheckpointError, match="zero_pp_rank_0_mp_rank_00_optim_states"):
        convert(partitioned, tmp_path / "none")


@pytest.mark.parametrize("kind", REFUSED)
def test_other_parallelism_is_refused_also_from_one_ranks_files(copy, kind):
    run = copy(f"{kind}-parallel") / "run"
    assert kind in fsdp_convert.inspect(run).problem.rpartition("DeepSpeed")[2]
    for file in [*run.glob("*/*mp_rank_01*"), *run.glob("*/*_rank_1_*")]:
        file.unlink()
    assert kind in fsdp_convert.inspect(run).problem.rpartition("DeepSpeed")[2]


def test_a_save_whose_optimizer_lies_in_swap_files_is_refused(copy):
    step = copy("stage3") / "run/global_step3"
    (step / "offloaded_tensors/rank0").mkdir(parents=True)
    assert "NVMe" in fsdp_convert.inspect(step).problem.rpartition("DeepSpeed")[2]


@pytest.mark.slow
def test_a_run_is_watched_averaged_and_advised_on(copy, tmp_path):
    case, out = copy("stage3"), tmp_path / "out"
    options = {"base": case / "base", **EXACT}
    reports = fsdp_convert.watch(case / "run", output=out, idle_timeout=0, **options)
    assert [report.source.step for report in reports] == [1, 2, 3]
    assert convert(case, out / "hf-global_step3", skip_existing=True).status == "skipped"
    fsdp_convert.average(case / "run", step="all", output=tmp_path / "mean", **options)
    steps = [tensors_on_disk(Path(report.output)) for report in reports]
    expected = {key: sum(step[key] for step in steps) / 3 for key in steps[0]}
    assert_same_tensors(tensors_on_disk(tmp_path / "mean"), expected, tolerance=1e-6)
    advice = fsdp_convert.verify(out, against=case / "run", base=case / "base")
    assert ([step.step for step in advice.safe_to_delete], [step.step for step in advice.keep]) == ([1, 2], [3])
