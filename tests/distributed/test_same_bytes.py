"""Any number of ranks writes what one process writes."""

import os
from functools import partial
from pathlib import Path

import pytest

from fsdp_convert.storage.store import LocalStore
from tests.distributed.launcher import command, files_of
from tests.training import models
from tests.training.assertions import assert_same_adapter, assert_same_model
from tests.training.synthetic import write_trainer_checkpoint

SMALL_FILES = ["--max-shard-size", "8KB"]


@pytest.mark.parametrize(
    ("name", "ranks", "verb", "words"),
    [
        ("llama-full", 1, "convert", SMALL_FILES),
        ("llama-full", 4, "convert", ["--dtype", "bfloat16"]),  # more ranks than files
        ("mixtral", 2, "convert", SMALL_FILES),
        ("neox-lora-train", 2, "convert", ["--merge", *SMALL_FILES]),
        ("run-folder", 2, "convert", ["--step", "all", *SMALL_FILES]),
        ("llama-full", 2, "prepare-resume", []),
        ("llama-full", 2, "prepare-resume", ["--for", "dcp"]),
        ("verl-full", 3, "prepare-resume", ["--for", "verl", "--world-size", 2]),
    ],
)
def test_ranks_write_the_bytes_of_one_process(case, cli, tmp_path, name, ranks, verb, words):
    words = [verb, *case(name).arguments(), *words]
    cli(*words, "-o", "alone").succeeded()
    command([tmp_path] * ranks, *words, "-o", "shared").succeeded()
    assert files_of(tmp_path / "shared") == files_of(tmp_path / "alone")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]


def test_raw_tensors_are_the_same_too(case, cli, tmp_path):
    words = [case("llama-full").checkpoint, "--raw", *SMALL_FILES]
    cli(*words, "-o", "alone").succeeded()
    command([tmp_path] * 2, *words, "-o", "shared").succeeded()
    assert files_of(tmp_path / "shared") == files_of(tmp_path / "alone")


def test_only_the_first_rank_prints(case, tmp_path):
    trained = case("neox-lora-train")
    job = command([tmp_path] * 3, *trained.arguments(), "-o", "out", "--json").succeeded()
    assert [report["status"] for report in job.ranks[0].json_lines()] == ["written"]
    assert [rank.stdout + rank.stderr for rank in job.ranks[1:]] == ["", ""]
    assert_same_adapter(trained, tmp_path / "out")


def test_one_bad_step_leaves_the_group_fit_for_the_rest(case, tmp_path):
    trained = case("run-folder").copy(tmp_path)
    shard = trained.checkpoint / "checkpoint-8/pytorch_model_fsdp_0/__1_0.distcp"
    values = trained.variant("step-8").state()["lm_head.weight"][30].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(values, bytes(len(values))))
    job = command([tmp_path] * 2, *trained.arguments(), "--step", "all", "-o", "out", *SMALL_FILES)
    job.whole.refused("__1_0.distcp is corrupt")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["hf-checkpoint-12", "hf-checkpoint-4"]
    assert_same_model(trained, tmp_path / "out/hf-checkpoint-12")


def log_reads(folder: Path) -> None:
    read_into = LocalStore.read_into

    def logged(self, path, offset, buffers):
        if path.endswith(".distcp"):
            with (folder / f"reads-{os.environ['RANK']}").open("a") as log:
                print(sum(map(len, buffers)), file=log)
        read_into(self, path, offset, buffers)

    LocalStore.read_into = logged


def test_each_rank_reads_only_its_share(tmp_path):
    model = models.llama(hidden_size=256, intermediate_size=512, num_hidden_layers=3)
    model.config.save_pretrained(tmp_path / "base")
    write_trainer_checkpoint(model.state_dict(), tmp_path / "checkpoint")
    words = ["checkpoint", "--base", "base", "--max-shard-size", "600KB", "--verify", "tensors"]
    command([tmp_path] * 3, *words, before=partial(log_reads, tmp_path)).succeeded()
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    shares = [sum(map(int, (tmp_path / f"reads-{rank}").read_text().split())) / size for rank in range(3)]
    assert all(0.25 < share < 0.45 for share in shares), shares


@pytest.mark.parametrize("name", ["qwen-tied", "neox-lora-train", "mixtral", "t5-added-tokens"])
@pytest.mark.slow
def test_full_verification_is_shared_between_the_ranks(case, tmp_path, name):
    job = command([tmp_path] * 2, *case(name).arguments(), "--verify", "full", "--json").succeeded()
    (logits,) = (check for check in job.whole.json_lines()[0]["checks"] if check["name"] == "logits")
    assert logits["status"] == "passed"
