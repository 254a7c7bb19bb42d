"""Programs written against a release keep working, and what users stored with it still opens."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import fsdp_convert
from tests.release.surface import surface

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
CONFIGS = [file for release in RELEASES for file in sorted(release.glob("configs/*.yaml"))]
# Each stored output, with the case and the arguments that wrote it.
OUTPUTS = {
    "model": ("verl-lora", ["--merge"]),
    "adapter": ("verl-lora", []),
    "raw": ("cookbook-layout", ["--raw", "--dtype", "bfloat16"]),
    "resume": ("verl-lora", ["--weights-only", "--for", "trainer"]),
}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    with tarfile.open(release / "outputs.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path / "stored")
    return tmp_path / "stored"


def broken_promises(promised, found, path=""):
    if not isinstance(promised, dict):
        return [] if found == promised else [f"{path} is {found}, not {promised}"]
    if not isinstance(found, dict):
        return [f"{path} is gone"]
    return [fault for key in promised for fault in broken_promises(promised[key], found.get(key), f"{path}/{key}")]


def test_every_name_argument_flag_and_field_is_still_there(release):
    promised, found = json.loads((release / "surface.json").read_text()), surface()
    assert broken_promises(promised, found) == []
    for name, described in promised["names"].items():
        added = found["names"][name].get("arguments", {}).items() if "arguments" in described else ()
        assert [key for key, new in added if key not in described["arguments"] and new["default"] == "required"] == []


def test_a_lost_flag_is_a_broken_promise():
    assert broken_promises({"convert": {"--raw": {}}}, {"convert": {}}) == ["/convert/--raw is gone"]


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_stored_output_verifies_and_is_up_to_date(cli, case, stored, kind):
    name, words = OUTPUTS[kind]
    checkpoint, verb = case(name).checkpoint, "prepare-resume" if kind == "resume" else "convert"
    assert [check.status for check in fsdp_convert.verify(stored / kind, strict=True).checks] == ["passed"]
    [report] = cli(verb, checkpoint, *words, "-o", stored / kind, "--skip-existing", "--json").succeeded().json_lines()
    assert report["status"] == "skipped"
    if kind != "resume":
        checks = fsdp_convert.verify(stored / kind, against=checkpoint).checks
        assert {check.name: check.status for check in checks}["values"] == "passed"


@pytest.mark.parametrize("config", CONFIGS, ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_a_stored_config_file_gives_the_options_that_it_gave(config, tmp_path):
    from fsdp_convert.cli.commands import commands

    promised = json.loads((config.parent / "options.json").read_text())[config.name]
    command = commands.commands["prepare-resume" if config.stem == "resume" else "convert"]
    found = command.make_context(command.name, ["ckpt", "--config", str(shutil.copy(config, tmp_path))]).params
    assert {name: found[name] for name in promised} == promised
