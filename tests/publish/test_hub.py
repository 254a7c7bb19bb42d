"""Pushing, with the real client against the loopback stand-in."""

import json
import os
import shlex
import traceback
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, HfFileSystem, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoModelForCausalLM

import fsdp_convert
from fsdp_convert.errors import HubError, VerificationError
from fsdp_convert.publish.hub.push import check_access, push_folder, warn_of_quota
from tests.publish.hub_server import READ_TOKEN, WRITE_TOKEN, front_matter, running_hub
from tests.publish.test_card import IDS, record_of, tiny_model, write_record

REPO = "alice/tuned"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "my model"
    tiny_model().save_pretrained(folder, max_shard_size="10KB")
    write_record(folder)
    return folder


@pytest.fixture
def adapter(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_model.bin").write_bytes(b"weights")
    edit(folder / "adapter_config.json", lora_alpha=16, base_model_name_or_path=str(tmp_path / "my base"))
    write_record(folder, "adapter")
    return folder


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def push(folder, repo=REPO, private=None, branch=None):
    return push_folder(folder, repo, private=private, branch=branch)


def download():
    folder = Path(snapshot_download(REPO))
    fsdp_convert.verify(folder)
    return folder


def test_a_pushed_model_comes_back_the_same(server, model):
    (model / "notes.txt").write_text("not recorded")
    url = push(model)
    repo = server.repos[REPO]
    assert url.endswith(f"/{REPO}/commit/{repo.refs['main']}")
    assert len(repo.commits) == 2
    assert repo.files().keys() == {*record_of(model).files, "conversion.json", "README.md", ".gitattributes"}
    download()
    assert torch.equal(AutoModelForCausalLM.from_pretrained(REPO)(IDS).logits, tiny_model()(IDS).logits)


def test_pushing_again_adds_no_commit(server, model):
    assert push(model) == push(model)
    assert len(server.repos[REPO].commits) == 2


def test_a_bare_name_belongs_to_the_user(server, model):
    check_access("tuned")
    push(model, "tuned")
    assert b"alice/tuned" in server.repos[REPO].files()["README.md"]


def test_stale_files_go_in_the_same_commit(server, model):
    stale = ["model.safetensors", "model-00001-of-00009.safetensors", "pytorch_model-00001-of-00002.bin"]
    stale += ["pytorch_model.bin.index.json", "adapter_config.json", "adapter_model.safetensors"]
    stale += ["chat_template.jinja", "additional_chat_templates/tools.jinja", "added_tokens.json", "modules.json"]
    kept = ["model-Q4.gguf", "training_args.bin", "results.json", "older/model.safetensors", "README.md"]
    repo = server.add(REPO, dict.fromkeys(stale + kept, b"old"))
    push(model)
    assert {name for name, data in repo.files().items() if data == b"old"} == set(kept)
    assert len(repo.commits) == 2


def test_stale_files_go_from_the_folders_of_a_pipelines_parts(server, tmp_path):
    (folder := tmp_path / "pipeline/2_Dense").mkdir(parents=True)
    (folder / "pytorch_model.bin").write_bytes(b"new")
    write_record(folder.parent)
    stale = ["2_Dense/model.safetensors", "2_Dense/diffusion_pytorch_model.fp16.bin", "model_index.json"]
    repo = server.add(REPO, dict.fromkeys([*stale, "2_Dense/notes.txt"], b"old"))
    push(folder.parent)
    assert [name for name, data in repo.files().items() if data == b"old"] == ["2_Dense/notes.txt"]


def test_an_adapter_removes_the_full_model_that_would_shadow_it(server, model, adapter):
    push(model)
    push(adapter)
    assert not [name for name in server.repos[REPO].files() if name.startswith(("model", "config"))]


def test_the_repos_card_outranks_a_recorded_one(server, model):
    (model / "README.md").write_text("local")
    write_record(model)
    server.add(REPO, {"README.md": b"theirs"})
    push(model)
    assert (download() / "README.md").read_text() == "theirs"


def test_the_repos_gitignore_drops_nothing(server, model):
    server.add(REPO, {".gitignore": b"*.safetensors\n"})
    push(model)
    download()


def at_step(folder, step):
    (folder / "adapter_model.bin").write_bytes(b"weights of step %d" % step)
    write_record(folder, "adapter")
    edit(folder / "conversion.json", source={"step": step})
    return folder


@pytest.mark.parametrize("route", ["preupload", "lfs_batch", "commit"])
def test_a_new_branch_appears_only_with_its_own_model_and_card(server, adapter, route):
    push(at_step(adapter, 10))
    repo, served = server.repos[REPO], set()
    repo.commit(repo.files() | {"model-Q4.gguf": b"step 10", "README.md": b"My notes on step 10"})
    server.before = lambda _: "step-20" in repo.refs and served.add(repo.files("step-20")["adapter_model.bin"])
    server.fail(route, 403)
    with pytest.raises(HubError, match="403"):
        push(at_step(adapter, 20), branch="step-20")
    assert repo.refs.keys() == {"main"}
    server.faults.clear()
    push(adapter, branch="step-20")
    assert served == {b"weights of step 20"} and repo.refs.keys() == {"main", "step-20"}
    assert not [name for name, data in repo.files("step-20").items() if b"step 10" in data]
    assert b"step 20" in repo.files("step-20")["README.md"]


def test_the_card_of_a_branch_that_was_made_from_main_loads_that_branch(server, adapter):
    for step, branch in [(10, None), (20, "step-20")]:
        edit(at_step(adapter, step) / "conversion.json", usage=["peft.AutoPeftModel.from_pretrained({output})"])
        push(adapter, branch=branch)
        server.repos[REPO].refs.setdefault("step-20", server.repos[REPO].refs["main"])
    assert b'revision="step-20"' in server.repos[REPO].files("step-20")["README.md"]


@pytest.mark.parametrize("added", [b"", b"My own results.\n"])
def test_a_later_push_brings_the_card_up_to_date_and_keeps_the_users_edits(server, adapter, added):
    (adapter / "extra").mkdir()
    (adapter / "extra/head.safetensors").write_bytes(b"step 10")
    push(at_step(adapter, 10))
    (adapter / "extra/head.safetensors").unlink()
    repo = server.repos[REPO]
    repo.commit(repo.files() | {"README.md": repo.files()["README.md"] + added})
    push(at_step(adapter, 20))
    assert not [name for name, data in repo.files().items() if b"step 10" in data]
    assert b"step 20" in repo.files()["README.md"] and repo.files()["README.md"].endswith(added)


def test_a_token_that_expires_again_and_again_is_renewed(server, model, monkeypatch):
    def expire(route):
        if route == "lfs_batch" and len(expired) < 4:
            expired.extend(server.tokens)
            server.tokens = {(renewed := f"hf_renewed{len(expired)}"): {"role": "write"}}
            os.environ["HF_TOKEN"] = renewed

    expired, server.before = [], expire
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    push(model)
    assert len(expired) == 4 and "conversion.json" in server.repos[REPO].files()


@pytest.mark.parametrize(
    ("repo", "plans", "stored", "private", "warns"),
    [
        (REPO, {}, {"private": 50}, None, True),
        (REPO, {}, {"private": 30, "public": 500}, None, False),
        (REPO, {}, {"private": 50}, False, False),
        (REPO, {"alice": {"isPro": True}}, {"private": 50}, None, False),
        ("team/new", {"team": {"canPay": False}}, {"private": 50}, None, True),
        ("team/new", {"team": {"canPay": True, "plan": "team"}}, {"private": 50}, None, False),
        ("team/new", {}, {"private": 50}, None, False),
    ],
)
def test_only_a_free_accounts_private_storage_draws_a_warning(server, caplog, repo, plans, stored, private, warns):
    server.plans |= plans
    server.storage = [{"visibility": visibility, "storage": size * 10**9} for visibility, size in stored.items()]
    warn_of_quota(repo, 60 * 10**9, private=private)
    assert any(record.name.startswith("fsdp_convert") for record in caplog.records) is warns


def test_a_branch_is_created_and_main_is_left_alone(server, model):
    repo = server.add(REPO, {"model.safetensors": b"old"})
    assert push(model, branch="steps/5") == push(model, branch="steps/5")
    assert repo.files() == {"model.safetensors": b"old"}
    loaded = AutoModelForCausalLM.from_pretrained(REPO, revision="steps/5")
    assert torch.equal(loaded(IDS).logits, tiny_model()(IDS).logits)


@pytest.mark.parametrize(
    ("before", "asked", "after"),
    [(None, None, True), (None, True, True), (None, False, False), (False, None, False), (True, None, True)],
)
def test_new_repos_are_private_and_old_ones_unchanged(server, adapter, before, asked, after):
    if before is not None:
        server.add(REPO, {}, private=before)
    push(adapter, private=asked)
    assert server.repos[REPO].private is after


def test_public_does_not_open_a_private_repo(server, adapter, caplog):
    repo = server.add(REPO, {}, private=True)
    push(adapter, private=False)
    assert repo.private
    assert "--public" in caplog.text


def test_private_is_refused_on_a_public_repo(server, adapter):
    server.add(REPO, {})
    with pytest.raises(HubError, match="--private"):
        check_access(REPO, private=True)
    with pytest.raises(HubError, match="--private"):
        push(adapter, private=True)
    assert {request.method for request in server.log} == {"GET"}


def test_local_paths_stay_local(server, adapter, tmp_path):
    paths = {"name_or_path": str(tmp_path), "vocab_file": str(tmp_path / "v"), "text": {"_name_or_path": str(tmp_path)}}
    edit(adapter / "tokenizer_config.json", **paths, eos_token="/s", merges_file="merges.txt", spm_file="s3://a/b")
    write_record(adapter, "adapter")
    before = {path: path.read_bytes() for path in adapter.iterdir()}
    push(adapter)
    copy = download()
    assert not [path for path in copy.iterdir() if str(tmp_path) in path.read_text()]
    assert json.loads((copy / "adapter_config.json").read_text())["base_model_name_or_path"] == "org/base"
    expected = {"text": {}, "eos_token": "/s", "merges_file": "merges.txt"}
    assert json.loads((copy / "tokenizer_config.json").read_text()) == expected
    assert before == {path: path.read_bytes() for path in adapter.iterdir()}


def test_a_guessed_alpha_is_refused_until_it_is_corrected(server, adapter):
    write_record(adapter, "adapter", guessed_lora_alpha=16)
    with pytest.raises(VerificationError, match="--lora-alpha"):
        push(adapter)
    assert not server.log
    edit(adapter / "adapter_config.json", lora_alpha=32)
    push(adapter)
    assert record_of(download()).guessed_lora_alpha is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "conversion.json").unlink(), "conversion.json"),
        (lambda folder: (folder / "adapter_model.bin").write_bytes(b"WEIGHTS"), "adapter_model.bin"),
        (lambda folder: write_record(folder, "resume"), "adapter"),
    ],
)
def test_only_verified_models_are_pushed(server, adapter, tmp_path, spoil, message):
    spoil(adapter)
    with pytest.raises((HubError, VerificationError), match=message) as caught:
        push(adapter)
    assert str(tmp_path) not in str(caught.value)
    assert not server.log


@pytest.mark.parametrize("route", ["create_repo", "lfs_put", "commit"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(401, "HF_TOKEN"), (403, "403"), (429, "429"), (503, "503"), ("drop", "HF_ENDPOINT")],
)
def test_a_failed_push_names_the_command_that_finishes_it(server, adapter, tmp_path, caplog, route, fault, message):
    folder = adapter.rename(tmp_path / "my adapter")
    server.fail(route, fault, message=f"{WRITE_TOKEN} cannot upload {folder}/x")
    with pytest.raises(HubError, match=message) as caught:
        push(folder, private=False, branch="step-5")
    command = shlex.split(str(caught.value).splitlines()[-1])
    assert command == ["fsdp-convert", "push", "my adapter", REPO, "--branch", "step-5", "--public"]
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert WRITE_TOKEN not in shown
    assert str(tmp_path) not in shown
    assert all(len(repo.commits) == 1 for repo in server.repos.values())
    server.faults.clear()
    push(Path(command[2]), private=False, branch="step-5")


@pytest.mark.parametrize("route", ["model_info", "preupload", "lfs_put", "commit"])
@pytest.mark.parametrize("fault", [429, 502, "drop", "drop answer"])
def test_a_passing_fault_still_gives_one_commit(server, adapter, route, fault):
    repo = server.add(REPO, {"model.safetensors": b"old"})
    server.fail(route, fault, times=1)
    assert push(adapter).endswith(repo.refs["main"])
    assert len(repo.commits) == 2
    download()


@pytest.mark.parametrize("repo", ["alice/new", "Alice/new", "team/new", "team/old"])
def test_checking_access_creates_nothing(server, repo):
    server.add("team/old", {})
    check_access(repo)
    assert {request.method for request in server.log} == {"GET"}


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", REPO, "HF_TOKEN"),
        ("hf_expired", REPO, "401"),
        (READ_TOKEN, REPO, "HF_TOKEN"),
        (WRITE_TOKEN, "bob/old", "403"),
        (WRITE_TOKEN, "a/b/c", "a/b/c"),
    ],
)
def test_missing_access_is_explained(server, monkeypatch, token, repo, message):
    server.add("bob/old", {})
    with monkeypatch.context() as patch, pytest.raises(HubError, match=message):
        patch.setenv("HF_TOKEN", token)
        check_access(repo)


def test_a_repo_that_may_not_be_created_is_refused_before_any_upload(server, adapter):
    with pytest.raises(HubError, match="rights to write under readers"):
        push(adapter, "readers/new")
    assert not server.blobs


def test_a_rate_limit_is_waited_out(server, adapter):
    server.fail("commit", 429, times=1)
    push(adapter)
    assert server.waits == [56]


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_under_xet_is_shown_with_its_status(server, adapter, monkeypatch, status):
    pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    server.fail("xet_token", status)
    with pytest.raises(HubError, match=str(status)):
        push(adapter)


@pytest.mark.parametrize(
    ("licence", "published"),
    [
        ({"license": "Own Terms 2"}, {"license": "other", "license_name": "own-terms-2"}),
        ({"license": "other", "license_name": "Own Terms"}, {"license": "other", "license_name": "own-terms"}),
        ({"license": "自定义"}, {}),
    ],
)
def test_a_licence_that_the_hub_does_not_know_is_still_named(server, adapter, licence, published):
    write_record(adapter, "adapter", {"name": "base"} | licence)
    push(adapter)
    card = server.repos[REPO].files()["README.md"].decode()
    assert {key: value for key, value in front_matter(card).items() if "license" in key} == published
    assert [*licence.values()][-1] in card


def test_offline_mode_is_named(server, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(HubError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        check_access(REPO)
    assert not server.log


def test_the_stand_in_serves_listings_and_ranges(server):
    data = bytes(range(256))
    server.add("org/base", {"run/step-1/__0_0.distcp": data, "config.json": b"{}"}, card={"license": "mit"})
    info = HfApi().model_info("org/base", files_metadata=True)
    assert info.card_data.license == "mit"
    assert [(file.size, bool(file.lfs)) for file in info.siblings] == [(2, False), (256, True)]
    files = HfFileSystem()
    assert files.ls("org/base/run", detail=False) == ["org/base/run/step-1"]
    (path,) = files.find("org/base/run")
    assert files.info(path, refresh=True)["size"] == 256
    with files.open(path, cache_type="none") as file:
        file.seek(10)
        assert file.read(5) == data[10:15]
    assert server.bytes_served("*.distcp") == 5


def test_the_stand_in_refuses_as_the_client_expects(server):
    server.add("org/gated", {"config.json": b"{}"}, gated=True)
    with pytest.raises(GatedRepoError):
        hf_hub_download("org/gated", "config.json")
    with pytest.raises(RevisionNotFoundError):
        HfApi().model_info("org/gated", revision="absent")
    with pytest.raises(RepositoryNotFoundError):
        hf_hub_download("org/absent", "config.json")
