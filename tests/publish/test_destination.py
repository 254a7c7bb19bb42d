"""Where an output may go, and what `--overwrite` never replaces."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import fsdp_convert
from fsdp_convert.errors import OutputError
from tests.publish.faults import snapshot
from tests.training.assertions import assert_same_model

MODEL = ("config.json", "model.safetensors")


@pytest.fixture
def trained(case, tmp_path):
    return case("llama-full").copy(tmp_path)


def convert(trained, output, **options):
    defaults = {"base": trained.base, "overwrite": True, "verify": "tensors"}
    return fsdp_convert.convert(trained.checkpoint, output=output, **defaults | options)


def folder_with(folder: Path, names) -> Path:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def assert_refused(trained, output, phrase, **options):
    before = snapshot(trained.folder.parent)
    with pytest.raises(OutputError, match=phrase):
        convert(trained, output, **options)
    assert snapshot(trained.folder.parent) == before
    assert not list(trained.folder.parent.rglob("*.fsdp-convert"))


@pytest.mark.parametrize("through_link", [False, True])
@pytest.mark.parametrize(
    "output", ["checkpoint-2", ".", "checkpoint-2/pytorch_model_fsdp_0", "checkpoint-2/hf", "base"]
)
def test_the_inputs_are_never_replaced(trained, tmp_path, output, through_link):
    (tmp_path / "link").symlink_to(trained.folder / output)
    named = "base" if output == "base" else "checkpoint"
    assert_refused(trained, tmp_path / "link" if through_link else trained.folder / output, named)


def test_a_model_that_holds_the_base_or_its_files_is_kept(trained, tmp_path):
    output = folder_with(tmp_path / "out", MODEL)
    assert_refused(trained, output, "base", base=shutil.copytree(trained.base, output / "inner"))
    shutil.rmtree(output / "inner")
    (trained.base / "model.safetensors").replace(output / "model.safetensors")
    (trained.base / "model.safetensors").symlink_to(output / "model.safetensors")
    assert_refused(trained, output, "base")


def test_a_base_that_the_checkpoint_names_is_kept(trained):
    (trained.checkpoint / "base_model.txt").write_text(str(trained.base))
    assert_refused(trained, trained.base, "base", base=None)


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["thesis.tex"], "--overwrite"),
        (["config.json", "train.py"], "--overwrite"),
        (["conversion.json", "rates.csv"], "--overwrite"),
        ([*MODEL, ".git/HEAD"], ".git"),
        ([*MODEL, "optimizer.pt"], "optimizer.pt"),
        ([*MODEL, "trainer_state.json"], "trainer_state.json"),
        ([*MODEL, "pytorch_model_fsdp.bin"], "pytorch_model_fsdp.bin"),
        ([*MODEL, "checkpoint-9/trainer_state.json"], "checkpoint-9"),
        ([*MODEL, "runs/step-9/__0_0.distcp"], "runs/step-9/__0_0.distcp"),
        ([*MODEL, "best/config.json", "best/model.safetensors"], "best"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_more_than_a_model_is_never_replaced(trained, tmp_path, names, phrase):
    assert_refused(trained, folder_with(tmp_path / "out", names), phrase)


def test_training_state_that_joined_our_output_is_kept(trained, tmp_path):
    convert(trained, tmp_path / "out")
    assert_refused(trained, folder_with(tmp_path / "out", ["optimizer.pt"]), "optimizer.pt")


def test_our_own_resumable_output_can_be_replaced(trained, tmp_path):
    fsdp_convert.prepare_resume(trained.checkpoint, base=trained.base, output=tmp_path / "out", target="fsdp")
    convert(trained, tmp_path / "out")
    assert_same_model(trained, tmp_path / "out")


def test_a_model_is_replaced_whole_and_only_on_request(trained, tmp_path):
    stale = ["config.json", "model-00001-of-00002.safetensors", "chat_template.jinja"]
    output = folder_with(tmp_path / "out", [*stale, "original/params.json"])
    assert_refused(trained, output, "--overwrite.*--skip-existing", overwrite=False)
    report = convert(trained, output)
    assert snapshot(output).keys() == {*report.files, "conversion.json", "original/params.json"}
    assert_same_model(trained, output)


def test_what_the_user_added_to_an_output_is_kept_and_named(trained, tmp_path):
    convert(trained, output := tmp_path / "out", max_shard_size="10kB")
    folder_with(output, ["README.md", "eval/results.json", "model-Q4.gguf", "added_tokens.json", "probe.safetensors"])
    (output / "data").symlink_to(tmp_path / "absent")
    report = convert(trained, output)
    kept = {
        "README.md",
        "eval/results.json",
        "model-Q4.gguf",
        "added_tokens.json.replaced",
        "probe.safetensors.replaced",
    }
    assert snapshot(output).keys() == {*report.files, "conversion.json", *kept} and (output / "data").is_symlink()
    assert all(name.partition("/")[0] in str(report.notes) for name in kept)
    assert_same_model(trained, output)
    assert convert(trained, output, strict=True).status == "written"


@pytest.mark.parametrize("output", ["file", "file/out"])
def test_a_file_is_no_destination(trained, tmp_path, output):
    assert_refused(trained, folder_with(tmp_path, ["file"]) / output, output)


@pytest.mark.parametrize("output", [Path("s3://bucket/out"), "S3://bucket/out", "hf://you/model", "nosuch://host/out"])
def test_a_url_never_becomes_a_local_folder(trained, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    assert_refused(trained, output, "bucket/out|you/model|host/out")


def test_free_space_is_checked_before_writing(trained, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert_refused(trained, tmp_path / "new/out", "1.0 kB")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=0, free=0))  # as some network mounts say
    assert convert(trained, tmp_path / "new/out").status == "written"


def test_the_working_directory_can_be_the_output(trained, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    for overwrite in (False, True):
        convert(trained, ".", overwrite=overwrite)
    assert_same_model(trained, Path())


@pytest.mark.parametrize("mask", [0o002, 0o077], ids=oct)
def test_permissions_follow_the_umask(trained, tmp_path, mask):
    previous = os.umask(mask)
    try:
        convert(trained, tmp_path / "out")
    finally:
        os.umask(previous)
    for path in (tmp_path / "out", *(tmp_path / "out").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~mask, path
