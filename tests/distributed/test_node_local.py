"""Checkpoints of which each node holds only its own ranks' files."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.distributed.launcher import command, files_of
from tests.training import models
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.case import Case
from tests.training.synthetic import write_dcp

pytestmark = pytest.mark.slow
WORDS = ["--base", "base", "--max-shard-size", "8KB", "-o", "out"]


def spread(trained: Case, parent: Path, nodes: int = 3) -> list[Path]:
    """A folder for each node, with `run/`. Only the first has the base, and the files that belong to no one rank."""
    folders = [parent / f"node-{node}" for node in range(nodes)]
    for file in filter(Path.is_file, trained.checkpoint.rglob("*")):
        rank = re.search(r"(?:^__|rank_?)(\d+)", file.name)
        target = folders[int(rank[1]) % nodes if rank else 0] / "run" / file.relative_to(trained.checkpoint)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    shutil.copytree(trained.base, folders[0] / "base")
    return folders


@pytest.mark.parametrize("name", ["llama-full", "llama-per-rank-bin", "verl-full", "run-folder"])
def test_the_output_appears_whole_on_the_first_node(case, tmp_path, name):
    nodes = spread(case(name), tmp_path)
    command(nodes, "run", *WORDS).succeeded()
    assert_same_model(case(name), nodes[0] / "out")
    assert (nodes[0] / "out/tokenizer.json").is_file()
    assert [[path.name for path in node.iterdir()] for node in nodes[1:]] == [["run"], ["run"]]


def test_one_node_alone_is_refused(case, cli, tmp_path):
    first, *_ = spread(case("llama-full"), tmp_path)
    cli(first / "run", "--base", first / "base").refused("__1_0.distcp")


def test_a_file_that_only_the_first_node_has_names_the_checkpoint(case, tmp_path):
    nodes = spread(case("llama-full"), tmp_path, 2)
    command(nodes, "run/pytorch_model_fsdp_0/.metadata", *WORDS, "--verify", "full").succeeded()
    assert_same_model(case("llama-full"), nodes[0] / "out")


def test_the_optimizer_is_collected_too(case, cli, tmp_path):
    trained = case("llama-full")
    nodes = spread(trained, tmp_path, 2)
    command(nodes, "prepare-resume", "run", "--base", "base", "-o", "out").succeeded()
    cli("prepare-resume", *trained.arguments(), "-o", "alone").succeeded()
    assert files_of(nodes[0] / "out") == files_of(tmp_path / "alone")


def test_with_a_shared_output_all_nodes_write_from_the_first_ones_base(case, tmp_path):
    trained = case("neox-lora-train")
    nodes = spread(trained, tmp_path)
    words = ["run", *WORDS, "-o", tmp_path / "out", "--merge", "--lora-alpha", 24]
    command(nodes, *words, before=hide_the_base).succeeded()
    assert_same_model(trained, tmp_path / "out", tolerance=1e-5)


def hide_the_base() -> None:
    """Other nodes find something else at the path of the first one's base."""
    if os.environ["RANK"] != "0":
        decoy = Path("decoy")
        decoy.write_bytes(bytes(Path("../node-0/base/model.safetensors").stat().st_size))
        for owner, name in ((os, "open"), (Path, "stat")):
            real = getattr(owner, name)

            def redirected(path, *args, real=real, **kwargs):
                return real(decoy if str(path).endswith("base/model.safetensors") else path, *args, **kwargs)

            setattr(owner, name, redirected)


def test_a_shard_that_no_node_has_is_named(case, tmp_path):
    command(spread(case("llama-full"), tmp_path)[:2], "run", *WORDS).failed_once("__2_0.distcp")


def test_a_copy_that_was_cut_short_is_passed_over(case, tmp_path):
    nodes, shard = spread(case("llama-full"), tmp_path, 2), "run/pytorch_model_fsdp_0/__1_0.distcp"
    (nodes[0] / shard).write_bytes((nodes[1] / shard).read_bytes()[:5000])
    command(nodes, "run", *WORDS).succeeded()
    assert_same_model(case("llama-full"), nodes[0] / "out")


def test_a_shard_of_an_earlier_run_is_refused(case, tmp_path):
    nodes, shard = spread(case("llama-full"), tmp_path, 2), "pytorch_model_fsdp_0/__1_0.distcp"
    shutil.copy(case("run-folder").checkpoint / "checkpoint-12" / shard, nodes[0] / "run" / shard)
    assert (nodes[0] / "run" / shard).stat().st_size == (nodes[1] / "run" / shard).stat().st_size
    command(nodes, "run", *WORDS).failed_once("__1_0.distcp", "different contents")
    assert not (nodes[0] / "out").exists()


def test_many_bands_cross_in_both_directions_at_once(tmp_path):
    weights = models.llama(hidden_size=512, intermediate_size=3000).state_dict()
    shards = write_dcp(weights, tmp_path / "first/run", 2)
    (tmp_path / "second/run").mkdir(parents=True)
    (shards / "__1_0.distcp").rename(tmp_path / "second/run/__1_0.distcp")
    words = ["run", "--raw", "--threads", 16, "--max-shard-size", "7MB", "-o", tmp_path / "out"]
    command([tmp_path / "first", tmp_path / "second"], *words).succeeded()
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), weights)
