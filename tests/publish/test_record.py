"""`conversion.json`, and `verify OUT`, which checks a copy against it."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

import fsdp_convert
from fsdp_convert.errors import VerificationError
from fsdp_convert.publish.record import RECORD, without_folders
from tests.checks.outputs import convert, edit_json, noted, passed
from tests.publish.faults import snapshot
from tests.publish.test_card import record_of

FORMAT_1 = Path(__file__).parent / "format-1"  # never regenerated: users keep such folders


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "copy")


def test_format_1_still_opens_and_verifies(folder):
    record = record_of(folder)
    assert (record.kind, record.source["step"], record.guessed_lora_alpha) == ("adapter", 2, 32)
    assert passed(fsdp_convert.verify(folder)).keys() == {"files"}


def test_it_lists_every_file_with_its_checksum_and_every_finding(case, tmp_path):
    report = convert(case("value-head"), tmp_path, max_shard_size="10kB")
    files = snapshot(tmp_path)
    record = json.loads(files.pop(RECORD))
    assert record["files"] == {
        name: {"size": len(data), "crc32": f"{zlib.crc32(data):08x}"} for name, data in files.items()
    }
    assert record["notes"] == report.to_dict()["notes"] != [] and record["checks"] == report.to_dict()["checks"]
    assert record.keys() >= json.loads((FORMAT_1 / RECORD).read_text()).keys()


@pytest.mark.parametrize("name", ["neox-lora-train-save-state", "run-folder"])
def test_it_holds_no_absolute_path(case, tmp_path, name):
    (tmp_path / "secret client").mkdir()
    trained = case(name).copy(tmp_path / "secret client")
    options = {"tokenizer": trained.base.as_uri().replace("%20", " ")}
    if trained.lora:
        options["adapter_config"] = trained.truth / "adapter"
    else:
        (trained.checkpoint / "checkpoint-12/pytorch_model_fsdp_0/.metadata").unlink()
    assert "secret client" in noted(convert(trained, tmp_path / "out", **options))
    text = (tmp_path / "out" / RECORD).read_text()
    assert "secret" not in text and "client" not in text and tmp_path.name not in text


@pytest.mark.parametrize(
    ("text", "known", "expected"),
    [
        ("skipped /home/me/run/checkpoint-5, which", [], "skipped checkpoint-5, which"),
        ("the base is /my disk/base", ["/my disk/base"], "the base is base"),
        ("org/data under extra/", ["/data", "/"], "org/data under extra/"),
        ("unlike sftp://me:secret@host/models/base's", [], "unlike base's"),
        ("from s3://client/tokenizer, at https://me:secret@host/a/b", [], "from tokenizer, at https://me@host/a/b"),
    ],
)
def test_only_the_folders_of_absolute_paths_are_cut(text, known, expected):
    assert without_folders(text, known) == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda file, data: file.write_bytes(data[:-1] + bytes([data[-1] ^ 1])),
        lambda file, data: file.write_bytes(data[:100]),
        lambda file, _: file.unlink(),
    ],
    ids=["flipped bit", "cut short", "absent"],
)
def test_a_damaged_copy_is_refused(folder, damage):
    file = folder / "adapter_model.safetensors"
    damage(file, file.read_bytes())
    with pytest.raises(VerificationError, match=file.name):
        fsdp_convert.verify(folder)


def test_weights_that_joined_the_copy_are_a_warning(folder):
    (folder / "README.md").touch()
    (folder / "model.safetensors").touch()
    [note] = (note for note in fsdp_convert.verify(folder).notes if note.code == "foreign-files")
    assert note.kind == "warning" and "model.safetensors" in note.text and "README" not in note.text


def test_a_guessed_alpha_is_a_warning_until_it_is_corrected(folder):
    with pytest.raises(VerificationError, match="lora_alpha"):
        fsdp_convert.verify(folder, strict=True)
    edit_json(folder / "adapter_config.json", lora_alpha=24)
    assert passed(fsdp_convert.verify(folder, strict=True)).keys() == {"files"}


@pytest.mark.parametrize(
    "fields",
    [
        {"format_version": 2},
        {"format_version": "one"},
        {"source": []},
        {"files": {}},
        {"files": {"config.json": {"size": 1}}},
        {"files": {"../other": {"size": 1, "crc32": "0"}}},
    ],
    ids=str,
)
def test_a_record_that_cannot_be_trusted_is_refused(folder, fields):
    edit_json(folder / RECORD, **fields)
    with pytest.raises(VerificationError, match=RECORD):
        fsdp_convert.verify(folder)


def test_the_command_needs_a_record_or_a_checkpoint(cli, folder):
    assert cli("verify", folder, "--json").succeeded().json_lines()[0]["checks"][0]["status"] == "passed"
    (folder / RECORD).unlink()
    cli("verify", folder).refused(RECORD, "--against")
