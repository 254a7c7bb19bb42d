"""Checkpoints read in place from S3 (moto's server) and from the Hub (the stand-in)."""

import sys
import time
from pathlib import Path

import fsspec
import pytest

from fsdp_convert import convert, inspect, prepare_resume
from fsdp_convert.storage.remote import RemoteStore
from tests.distributed.launcher import command, files_of
from tests.training import models
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint


def test_a_run_folder_is_read_by_ranges_without_its_optimizer(case, s3, tmp_path):
    trained = case("run-folder")
    s3.upload(trained.checkpoint, "runs", "team/run/")
    convert("s3://runs/team/run/", base=trained.base)
    assert_same_model(trained, tmp_path / "hf-checkpoint-12")
    shards = [(key, span) for key, span in s3.downloads if key.endswith(".distcp")]
    assert {Path(key).parent for key, _ in shards} == {Path("/runs/team/run/checkpoint-12/pytorch_model_fsdp_0")}
    assert all(span for _, span in shards)
    assert [path.name for path in tmp_path.iterdir()] == ["hf-checkpoint-12"]


@pytest.mark.slow
def test_ranks_read_a_checkpoint_and_a_base_from_buckets(case, s3, tmp_path):
    trained = case("llama-full")
    s3.upload(trained.checkpoint, "whole-bucket")
    s3.upload(trained.base, "bases", "llama/")
    words = ["s3://whole-bucket", "--base", "s3://bases/llama", "--max-shard-size", "8KB", "-o", "out"]
    command([tmp_path] * 2, *words).succeeded()
    assert_same_model(trained, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_a_missing_bucket_is_named(cli, s3):
    cli.inline("s3://no-such-bucket/run", "--raw").refused("s3://no-such-bucket/run")


@pytest.mark.parametrize(("protocol", "module", "extra"), [("s3", "s3fs", "[s3]"), ("gs", "gcsfs", "[gcs]")])
def test_a_missing_extra_is_named(cli, monkeypatch, protocol, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    cli.inline(f"{protocol}://bucket/run", "--raw").refused(extra)


def test_a_checkpoint_on_the_hub_is_read_once_and_not_cached(hub, tmp_path):
    weights = models.llama(hidden_size=256, intermediate_size=2048).state_dict()
    write_trainer_checkpoint(weights, tmp_path / "repo/checkpoint-5")
    hub.add("org/run", tmp_path / "repo", revision="try-2")
    convert("hf://org/run@try-2/checkpoint-5", raw=True, output="out")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), weights)
    assert hub.bytes_served("*.distcp") < 1.25 * sum(tensor.nbytes for tensor in weights.values())
    assert not list((tmp_path / "home").rglob("*.distcp"))


@pytest.mark.slow
def test_a_run_on_the_hub_serves_every_verb(case, hub, tmp_path):
    trained = case("run-folder")
    hub.add("org/run", trained.checkpoint)
    convert("hf://org/run", base=trained.base, step=4, verify="full")
    assert_same_model(trained.variant("step-4"), tmp_path / "hf-checkpoint-4")
    assert hub.bytes_served("*optimizer*.distcp") == 0
    assert not inspect("hf://org/run", base=trained.base).problem
    prepare_resume("hf://org/run", base=trained.base, output="remote")
    prepare_resume(trained.checkpoint, base=trained.base, output="local")
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")


def test_a_mistyped_repo_is_named(cli, hub):
    cli.inline("hf://org/no-such-run", "--raw").refused("hf://org/no-such-run")


@pytest.mark.parametrize(("threads", "least", "most"), [(None, 8, 256), (2, 2, 2)])
@pytest.mark.slow
def test_slow_storage_gets_many_reads_in_flight(tmp_path, monkeypatch, threads, least, most):
    weights = models.llama(num_hidden_layers=12 if threads is None else 1).state_dict()
    fsspec.filesystem("memory").put(str(write_trainer_checkpoint(weights, tmp_path / "slow", 2)), "/slow", True)
    read_into, waiting, counts = RemoteStore.read_into, [], []

    def slow(*arguments):
        waiting.append(None)
        counts.append(len(waiting))
        time.sleep(0.03)
        waiting.pop()
        read_into(*arguments)

    monkeypatch.setattr(RemoteStore, "read_into", slow)
    try:
        convert("memory:///slow", raw=True, output=tmp_path / "out", threads=threads)
    finally:
        fsspec.filesystem("memory").rm("/slow", recursive=True)
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), weights)
    assert least <= max(counts) <= most
