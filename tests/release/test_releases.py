"""What users stored with a release still opens."""

import json
import shutil
import tarfile
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

import fsdp_convert
from tests.training.assertions import assert_same_tensors, tensors_on_disk

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/outputs.tar.xz"))
CONFIGS = [file for release in RELEASES for file in sorted(release.glob("configs/*.yaml"))]
# Each stored output, with the case that it can be compared with.
OUTPUTS = {"model": "verl-lora", "adapter": "verl-lora", "raw": "cookbook-layout", "resume": None}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    for file in release.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(tmp_path / "stored")
    return tmp_path / "stored"


def test_a_stored_names_file_and_witness_give_the_weights_that_they_gave(release, stored, tmp_path):
    inputs = stored / "own-names"
    options = {"base": inputs / "base", "names": release / "names.yaml", "output": tmp_path / "out"}
    report = fsdp_convert.convert(inputs / "checkpoint-1", **options)
    assert {check.name: check.status for check in report.checks}["witness"] == "passed"
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), tensors_on_disk(inputs / "output"))


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_stored_output_verifies(case, stored, kind):
    assert [check.status for check in fsdp_convert.verify(stored / kind, strict=True).checks] == ["passed"]
    if name := OUTPUTS[kind]:
        checks = fsdp_convert.verify(stored / kind, against=case(name).checkpoint).checks
        assert {check.name: check.status for check in checks}["values"] == "passed"


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        ("model", partial(fsdp_convert.convert, merge=True)),
        ("adapter", fsdp_convert.convert),
        ("raw", partial(fsdp_convert.convert, raw=True, dtype="bfloat16")),
        ("resume", partial(fsdp_convert.prepare_resume, target="trainer", weights_only=True)),
        ("resume-with-optimizer", partial(fsdp_convert.prepare_resume, target="trainer")),
    ],
)
def test_a_stored_output_is_up_to_date(case, stored, kind, write):
    versions = json.loads((stored / kind / "conversion.json").read_text())["versions"]
    if kind != "raw" and any(versions[name] != metadata.version(name) for name in ("transformers", "peft")):
        pytest.skip("other versions of the libraries write other configs")
    source = case(OUTPUTS.get(kind) or "verl-lora").checkpoint
    assert write(source, output=stored / kind, skip_existing=True).status == "skipped"


@pytest.mark.parametrize("config", CONFIGS, ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_a_stored_config_file_gives_the_options_that_it_gave(config, tmp_path):
    from fsdp_convert.cli.commands import commands

    promised = json.loads((config.parent / "options.json").read_text())[config.name]
    command = commands.commands["prepare-resume" if config.stem == "resume" else "convert"]
    found = command.make_context(command.name, ["ckpt", "--config", str(shutil.copy(config, tmp_path))]).params
    assert {name: found[name] for name in promised} == promised
