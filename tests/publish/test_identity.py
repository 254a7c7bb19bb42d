"""`--skip-existing` keeps an output if, and only if, the inputs and options would give it again."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.errors import OutputError, VerificationError
from fsdp_convert.storage.store import LocalStore
from tests.checks.outputs import DOWN, convert, edit_json
from tests.publish.faults import snapshot
from tests.publish.hub_server import running_hub
from tests.training import models
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")


@pytest.fixture
def trained(case, tmp_path):
    return case("llama-full").copy(tmp_path)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def again(trained, output, **options):
    return convert(trained, output, **{"skip_existing": True, "verify": "tensors"} | options)


def model_files(folder):
    return {name: data for name, data in snapshot(folder).items() if name != "conversion.json"}


def assert_replaced_only_on_request(trained, output, **options):
    """It is refused, and with --overwrite becomes what a first conversion gives."""
    before = snapshot(output)
    with pytest.raises(OutputError, match="--overwrite"):
        again(trained, output, **options)
    assert snapshot(output) == before
    assert again(trained, output, overwrite=True, **options).status == "written"
    again(trained, fresh := output.with_name("fresh"), **options)
    assert model_files(output) == model_files(fresh)


@pytest.mark.slow
def test_an_output_that_is_up_to_date_is_not_touched_and_transformers_is_not_imported(trained, output):
    convert(trained, output)
    before = output.stat().st_ino
    (trained.folder / "train.log").write_text("a log that has grown")
    words = [*trained.arguments(), "-o", output, "--skip-existing", "--overwrite", "--threads", "1", "--json"]
    command = [sys.executable, "-X", "importtime", "-m", "fsdp_convert", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert json.loads(result.stdout)["status"] == "skipped" and output.stat().st_ino == before
    assert "torch" in imported and "transformers" not in imported


@pytest.mark.parametrize(("name", "options"), [("llama-full", {}), ("neox-lora-train", {"merge": True})])
def test_a_copy_of_the_inputs_keeps_the_output(case, tmp_path, output, name, options):
    again(case(name), output, **options)
    before = snapshot(output)
    assert again(case(name).copy(tmp_path), output, **options).status == "skipped"
    assert snapshot(output) == before


def test_an_output_to_resume_from_is_compared_too(trained, output):
    options = {"base": trained.base, "output": output, "target": "trainer", "skip_existing": True}
    fsdp_convert.prepare_resume(trained.checkpoint, **options)
    (trained.shards / ".metadata").touch()
    assert fsdp_convert.prepare_resume(trained.checkpoint, **options).status == "skipped"
    edit_json(trained.checkpoint / "trainer_state.json", epoch=99)
    with pytest.raises(OutputError, match=r"trainer_state\.json"):
        fsdp_convert.prepare_resume(trained.checkpoint, **options)


SAVES = {
    "dcp": lambda state, folder: write_dcp(state, folder),
    "safetensors": lambda state, folder: save_file(state, folder / "model.safetensors"),
    "torch.save": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
}


@pytest.mark.parametrize("layout", SAVES)
def test_one_changed_value_shows_although_sizes_and_times_are_restored(tmp_path, output, layout):
    state = models.llama().state_dict()
    first, second = tmp_path / "checkpoint-1", tmp_path / "second"
    first.mkdir(), second.mkdir()
    SAVES[layout](state, first)
    options = {"raw": True, "output": output, "skip_existing": True, "overwrite": True}
    fsdp_convert.convert(first, **options)
    state[DOWN][-1, -1] += 1
    SAVES[layout](state, second)
    for file in (file for file in first.iterdir() if file.name != ".metadata"):
        old = file.stat()
        file.write_bytes((second / file.name).read_bytes())
        os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
        assert file.stat().st_size == old.st_size
    assert fsdp_convert.convert(first, **options).status == "written"
    assert_same_tensors(tensors_on_disk(output), state)


def _add_template(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("tools")


def _add_tokenizer(folder):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = "late"
    tokenizer.save_pretrained(folder)


CHANGES = {
    "the base's config": lambda trained, _: edit_json(trained.base / "config.json", hidden_act="relu"),
    "the base's licence": lambda trained, _: (trained.base / "LICENSE").write_text("terms"),
    "a config in the run": lambda trained, _: models.llama(rms_norm_eps=1e-3).config.save_pretrained(trained.folder),
    "a tokenizer in the run": lambda trained, _: _add_tokenizer(trained.folder),
    "a tokenizer in the step": lambda trained, _: _add_tokenizer(trained.checkpoint),
    "a template in the run": lambda trained, _: _add_template(trained.folder),
    "the output's weights": lambda _, output: (output / "model.safetensors").write_bytes(b""),
    "the output's config": lambda _, output: (output / "generation_config.json").unlink(),
    "no record": lambda _, output: (output / "conversion.json").unlink(),
    "a damaged record": lambda _, output: (output / "conversion.json").write_text("{"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_or_arrives_shows(trained, output, change):
    again(trained, output)
    CHANGES[change](trained, output)
    assert_replaced_only_on_request(trained, output)


def test_a_file_that_leaves_shows(trained, output):
    models.llama(rms_norm_eps=1e-3).config.save_pretrained(trained.folder)
    again(trained, output)
    (trained.folder / "config.json").unlink()
    assert_replaced_only_on_request(trained, output)


def test_new_weights_in_the_base_of_a_merge_show(case, tmp_path, output):
    trained = case("neox-lora-train").copy(tmp_path)
    again(trained, output, merge=True)
    weights = {name: tensor + 1e-3 for name, tensor in tensors_on_disk(trained.base).items()}
    save_file(weights, trained.base / "model.safetensors", {"format": "pt"})
    assert_replaced_only_on_request(trained, output, merge=True)


def test_a_new_commit_of_a_hub_base_shows_only_if_it_matters(trained, tmp_path, output):
    with running_hub(tmp_path / "home") as hub:
        hub.add("org/base", trained.base)
        again(trained, output, base="org/base")
        (trained.base / "README.md").write_text("a card")
        hub.add("org/base", trained.base)
        assert again(trained, output, base="org/base").status == "skipped"
        (trained.base / "LICENSE").write_text("terms")
        hub.add("org/base", trained.base)
        assert_replaced_only_on_request(trained, output, base="org/base")


@pytest.mark.parametrize("given", [False, True], ids=["the run's arguments", "--adapter-config"])
def test_a_corrected_alpha_shows(case, tmp_path, output, given):
    trained = case("neox-lora-train").copy(tmp_path)
    file = trained.truth / "adapter/adapter_config.json" if given else trained.folder / "args.json"
    if not given:
        file.write_text(json.dumps({"lora_rank": trained.lora["r"], "lora_alpha": 24}))
    options = {"lora_alpha": None, "adapter_config": file if given else None}
    again(trained, output, **options)
    edit_json(file, lora_alpha=8)
    assert_replaced_only_on_request(trained, output, **options)


def test_an_edited_tokenizer_or_names_file_shows(trained, tmp_path, output):
    models.tokenizer().save_pretrained(tokenizer := tmp_path / "given")
    (names := tmp_path / "names.yaml").write_text("names: {lm_head: lm_head}")
    options = {"tokenizer": tokenizer, "names": names, "overwrite": True}
    again(trained, output, **options)
    _add_template(tokenizer)
    assert again(trained, output, **options).status == "written"
    names.write_text("names: {lm_head: {to: lm_head, steps: [deinterleave_rope]}}")
    with pytest.raises(fsdp_convert.ConversionError):
        again(trained, output, **options | {"overwrite": False})


@pytest.mark.parametrize("name", ["verl-lora", "llama-full"])
def test_the_identity_covers_every_file_that_a_conversion_reads(case, tmp_path, output, monkeypatch, name):
    def read_and_note(store, path, *arguments, read_into=LocalStore.read_into):
        read.add(Path(path))
        return read_into(store, path, *arguments)

    def identity():
        again(trained, output, skip_existing=False, overwrite=True)
        return json.loads((output / "conversion.json").read_text())["identity"]

    trained, read = case(name).copy(tmp_path), set()
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "read_into", read_and_note)
        identities = [identity()]
    assert identity() == identities[0]
    inputs = sorted(file for file in read if file.is_relative_to(trained.folder))
    for file in inputs:
        file.write_bytes(file.read_bytes() + b"\n" * (file.suffix in (".json", ".jinja")))
        identities.append(identity())
    assert len(set(identities)) == len(identities) > 5


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"raw": True}, {"max_shard_size": "9kB"}], ids=str)
def test_an_option_that_changes_the_output_is_named(trained, output, options):
    again(trained, output)
    with pytest.raises(OutputError, match=f"--{next(iter(options)).replace('_', '-')}"):
        again(trained, output, **options)
    assert again(trained, output, overwrite=True, **options).status == "written"
    assert again(trained, output, **options).status == "skipped"


@pytest.mark.parametrize(("first", "idle"), [({}, {"lora_alpha": 8}), ({"raw": True}, {"model_class": "A"})], ids=str)
def test_an_option_without_effect_is_named_and_does_not_fail(trained, output, first, idle):
    again(trained, output, **first)
    report = again(trained, output, **first, **idle)
    assert report.status == "skipped" and f"--{next(iter(idle)).replace('_', '-')}" in str(report.notes)


def test_an_older_record_is_kept_only_if_the_values_are_the_same(trained, output):
    again(trained, output)
    edit_json(output / "conversion.json", identity=None)
    edit_json(output / "config.json", transformers_version="4.0.0")
    assert again(trained, output).status == "skipped"
    weights = trained.state()
    weights[DOWN][-1, -1] += 1
    write_trainer_checkpoint(weights, trained.checkpoint)
    assert_replaced_only_on_request(trained, output)


@pytest.mark.parametrize("options", [{"verify": "full"}, {"strict": True}], ids=str)
def test_more_checks_are_run_on_the_output_as_it_is(trained, output, options):
    convert(trained, output)
    before = snapshot(output)
    report = convert(trained, output, skip_existing=True, **options)
    assert report.status == "skipped" and snapshot(output) == before
    assert {"files", "values" if "verify" in options else "forward"} <= {check.name for check in report.checks}
    weights = before["model.safetensors"]
    (output / "model.safetensors").write_bytes(weights[:-4] + bytes([weights[-4] ^ 1]) + weights[-3:])
    with pytest.raises(VerificationError):
        convert(trained, output, skip_existing=True, **options)


def test_fewer_checks_need_none(trained, output):
    convert(trained, output, strict=True)
    assert again(trained, output).checks == []


def test_a_sweep_converts_only_the_new_steps(case, cli, tmp_path):
    trained = case("run-folder")
    words = (*trained.arguments(), "-o", "all", "--skip-existing", "--json", "--step")
    cli.inline(*words, "4,8").succeeded()
    reports = cli.inline(*words, "all").succeeded().json_lines()
    assert [report["status"] for report in reports] == ["skipped", "skipped", "written"]
    assert_same_model(trained.variant("step-8"), tmp_path / "all/hf-checkpoint-8")
