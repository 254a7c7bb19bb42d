"""`--push-to-hub` and `push`, from a checkpoint to a model loaded from the stand-in Hub."""

import shlex
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.publish.hub_server import READ_TOKEN, WRITE_TOKEN, running_hub
from tests.training.assertions import assert_same_adapter, assert_same_model

REPO = "alice/tuned"


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with running_hub(tmp_path / "home") as server:
        yield server


def download(revision=None):
    return Path(snapshot_download(REPO, revision=revision))


def test_one_command_converts_and_publishes(case, cli, hub):
    trained = case("llama-full")
    hub.add("org/base", trained.base, card={"license": "apache-2.0"})
    result = cli.inline(trained.checkpoint, "--base", "org/base", "--push-to-hub", REPO, "--json").succeeded()
    assert result.json_lines()[0]["url"].endswith(hub.repos[REPO].refs["main"])
    assert hub.repos[REPO].private
    assert_same_model(trained, download())
    cli.inline("verify", download()).succeeded()
    card = yaml.safe_load((download() / "README.md").read_text().split("---")[1])
    assert (card["base_model"], card["license"]) == ("org/base", "apache-2.0")


def test_an_earlier_output_is_pushed_without_local_paths_or_the_token(case, cli, hub, tmp_path):
    trained = case("neox-lora-train")
    cli.inline(*trained.arguments(), "-o", tmp_path / "out").succeeded()
    result = cli.inline("push", "out", REPO, "--public", "--branch", "v1", "--verbose").succeeded()
    assert not hub.repos[REPO].private
    assert_same_adapter(trained, download("v1"))
    published = b"".join(hub.repos[REPO].files("v1").values()) + (result.stdout + result.stderr).encode()
    assert not [secret for secret in (trained.folder, tmp_path, WRITE_TOKEN) if str(secret).encode() in published]


def test_each_step_gets_a_branch(case, cli, hub):
    trained = case("run-folder")
    cli.inline(*trained.arguments(), "--step", "4,12", "--push-to-hub", REPO).succeeded()
    assert hub.repos[REPO].refs.keys() == {"main", "step-4", "step-12"}
    assert_same_model(trained.variant("step-4"), download("step-4"))
    assert_same_model(trained, download("step-12"))


def test_access_is_checked_before_converting(case, cli, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    cli.inline(*case("llama-full").arguments(), "-o", "out", "--push-to-hub", REPO).refused(REPO, "HF_TOKEN")
    assert not (tmp_path / "out").exists()
    assert not hub.repos


def test_a_failed_upload_names_the_command_that_finishes_it(case, cli, hub):
    hub.fail("commit", 500)
    result = cli.inline(*case("llama-full").arguments(), "-o", "my model", "--push-to-hub", REPO).refused("500")
    hub.faults.clear()
    cli.inline(*shlex.split(result.stderr.splitlines()[-1])[1:]).succeeded()
    assert_same_model(case("llama-full"), download())


def test_a_dry_run_publishes_nothing_and_tells_of_a_full_account(case, cli, hub):
    hub.storage = [{"visibility": "private", "storage": 100 * 10**9}]
    result = cli.inline(*case("llama-full").arguments(), "--push-to-hub", REPO, "--dry-run").succeeded()
    assert not hub.repos and REPO in result.stderr
