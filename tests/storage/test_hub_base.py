"""A base on the Hub, through the real client."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download, hf_api, hf_hub_download, snapshot_download

from fsdp_convert import ConversionError, convert
from tests.distributed.launcher import command, files_of
from tests.lora.runs import Run, Scenario
from tests.publish.hub_server import WRITE_TOKEN
from tests.training import models
from tests.training.assertions import assert_same_adapter, assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint

BASE = "org/base"


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def warnings_of(report):
    return " ".join(note.text for note in report.notes if note.kind == "warning")


def test_an_id_a_revision_and_a_folder_give_the_same_files(case, hub, tmp_path):
    trained = case("neox-full")
    hub.add(BASE, trained.base)
    hub.add("org/moved-on", case("llama-full").base)
    commit = hub.add("org/moved-on", trained.base, revision="step-3").refs["step-3"]
    convert(trained.checkpoint, base=trained.base, output="local")
    assert_same_model(trained, tmp_path / "local")
    for number, (base, revision) in enumerate([(BASE, None), ("org/moved-on", "step-3"), ("org/moved-on", commit)]):
        convert(trained.checkpoint, base=base, base_revision=revision, output=str(number))
        assert files_of(tmp_path / str(number)) == files_of(tmp_path / "local")
    assert json.loads((tmp_path / "1/conversion.json").read_text())["base"]["revision"] == commit


@pytest.mark.sampled(1)
@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_full_model_needs_only_a_sample_of_the_bases_weights(hub, tmp_path, weights):
    model = models.llama(hidden_size=256, intermediate_size=2048)
    model.save_pretrained("base")
    if weights.endswith(".bin"):
        (tmp_path / "base/model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "base" / weights)
    hub.add(BASE, tmp_path / "base")
    convert(write_trainer_checkpoint(model.state_dict(), tmp_path / "checkpoint"), base=BASE)
    assert 0 < hub.bytes_served(weights) < (tmp_path / "base" / weights).stat().st_size / 20
    assert sum(request.file == weights for request in hub.log) < 150


def test_only_a_merge_downloads_the_weights_and_only_one_form_of_them(case, hub, tmp_path):
    trained = case("neox-lora-train")
    files = {path.name: path.read_bytes() for path in trained.base.iterdir()}
    weights = files["model.safetensors"]
    hub.add(BASE, files | {"model.fp16.safetensors": weights, "pytorch_model.bin": weights})
    convert(trained.checkpoint, base=BASE, lora_alpha=24, output="adapter")
    assert_same_adapter(trained, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == BASE
    assert hub.bytes_served("model.safetensors") < int.from_bytes(weights[:8], "little") + 100  # the header
    convert(trained.checkpoint, base=BASE, lora_alpha=24, merge=True, output="merged")
    assert_same_model(trained, tmp_path / "merged", tolerance=1e-5)
    assert len(weights) < hub.bytes_served("model.safetensors") < 2 * len(weights)
    assert hub.bytes_served("*.bin") == hub.bytes_served("*.fp16.*") == 0


def test_offline_a_cached_base_serves_as_well(case, hub, tmp_path, go_offline):
    trained = case("neox-lora-train")
    hub.add(BASE, trained.base)
    snapshot_download(BASE)
    go_offline()
    hub.log.clear()
    convert(trained.checkpoint, base=BASE, lora_alpha=24, merge=True, output="out")
    assert_same_model(trained, tmp_path / "out", tolerance=1e-5)
    assert not hub.log


def test_what_one_conversion_fetched_serves_the_next_offline(case, hub, tmp_path, go_offline):
    trained = case("neox-full")
    hub.add(BASE, trained.base)
    assert not warnings_of(convert(trained.checkpoint, base=BASE, output="online"))
    go_offline()
    assert "holds no weights" in warnings_of(convert(trained.checkpoint, base=BASE, output="offline"))
    assert_same_tensors(tensors_on_disk(tmp_path / "offline"), tensors_on_disk(tmp_path / "online"))
    assert files_of(tmp_path / "offline").keys() == files_of(tmp_path / "online").keys()


def test_offline_a_cached_config_cannot_be_merged_into(case, hub, go_offline):
    trained = case("neox-lora-train")
    hub.add(BASE, trained.base)
    hf_hub_download(BASE, "config.json")
    go_offline()
    with pytest.raises(ConversionError, match=f"hf download {BASE}"):
        convert(trained.checkpoint, base=BASE, lora_alpha=24, merge=True)


def test_the_cache_serves_while_the_hub_is_down(case, hub, tmp_path):
    hub.add(BASE, case("llama-full").base)
    snapshot_download(BASE)
    hub.fail("model_info", 503)
    convert(case("llama-full").checkpoint, base=BASE, output="out")
    assert_same_model(case("llama-full"), tmp_path / "out")


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["org/gated"], ["org/gated", "hf auth login"]),
        (["org/bsae"], ["org/bsae", "HF_TOKEN"]),
        ([BASE, "--base-revision", "v9"], ["v9", "--base-revision"]),
        (["./bsae"], ["./bsae"]),
    ],
)
def test_a_base_that_cannot_be_had_is_explained(case, cli, hub, words, phrases):
    hub.add(BASE, case("llama-full").base)
    hub.add("org/gated", case("llama-full").base, gated=True)
    cli.inline(case("llama-full").checkpoint, "--base", *words).refused(*phrases)


def test_offline_mode_is_named_when_nothing_is_cached(case, cli, hub, go_offline):
    go_offline()
    cli.inline(case("llama-full").checkpoint, "--base", BASE).refused(BASE, "HF_HUB_OFFLINE")


def test_a_gated_base_opens_to_those_with_access(case, hub, tmp_path):
    hub.add(BASE, case("llama-full").base, gated=True, granted=True)
    assert not warnings_of(convert(case("llama-full").checkpoint, base=BASE, output="out"))
    assert_same_model(case("llama-full"), tmp_path / "out")


def use_hub(url: str, home: Path) -> None:
    """The first rank alone knows the Hub and has a cache. The others stay offline."""
    if os.environ["RANK"] == "0":
        os.environ["HF_TOKEN"] = WRITE_TOKEN
        constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET, constants.HF_HUB_CACHE = False, True, str(home)
        constants.ENDPOINT = hf_api.api.endpoint = url
        constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
        file_download.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE


def test_of_several_ranks_one_downloads(case, hub, tmp_path):
    trained = case("neox-lora-train")
    hub.add(BASE, trained.base)
    words = [trained.checkpoint, "--base", BASE, "--lora-alpha", 24, "--merge", "--max-shard-size", "8KB", "-o", "out"]
    command([tmp_path] * 2, *words, before=partial(use_hub, hub.url, tmp_path / "cache")).succeeded()
    assert_same_model(trained, tmp_path / "out", tolerance=1e-5)
    assert hub.bytes_served("model.safetensors") < 2 * (trained.base / "model.safetensors").stat().st_size


def test_an_adapter_on_the_hub_is_a_base_with_its_own_base_beneath(hub, tmp_path):
    run = Run(Scenario(), tmp_path)
    run.model.peft_config["default"].base_model_name_or_path = BASE
    hub.add(BASE, run.base)
    commit = hub.add("org/sft", run.next_stage()).refs["main"]
    run.assert_merged(merged := run.convert(run.save(), base="org/sft", merge=True))
    base = json.loads((tmp_path / merged.output / "conversion.json").read_text())["base"]
    assert (base["id"], base["revision"], base["adapts"]["id"]) == ("org/sft", commit, BASE)
