"""The scripts in `launch/`, submitted to a real SLURM: `make test-slurm`."""

import shlex
from pathlib import Path

import pytest

from tests.launch.slurm_cluster import running_slurm
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.slow
LAUNCH = Path(__file__).parents[2] / "launch"
# The nodes have no GPUs, and their names do not resolve.
VARIABLES = {
    "slurm-cpu.sbatch": {},
    "slurm-one-node.sbatch": {"SBATCH_GPUS_PER_NODE": "0", "RANKS_PER_NODE": "2"},
    "slurm-multi-node.sbatch": {"FIRST_NODE_ADDR": "127.0.0.1"},
}


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


def assert_completes(slurm, job: str) -> None:
    state, printed = slurm.wait_for(job)
    assert state == "COMPLETED", printed


def submit_from_training(slurm, folder: Path, *words: object, **variables: str) -> str:
    """Run `sbatch WORDS` in a task of a job that has its own memory, CPU binding and torchrun's variables."""
    rank = ["env", "RANK=0", "WORLD_SIZE=8", "TORCHELASTIC_RUN_ID=none", "MASTER_ADDR=training.invalid"]
    task = shlex.join(map(str, ["srun", "--cpu-bind=cores", *rank, "sbatch", "--parsable", *words]))
    training = ["sbatch", "--parsable", "--mem-per-cpu=100", "--wrap", f"{task} >submitted"]
    assert_completes(slurm, slurm.run(*training, cwd=folder, **variables))
    return (folder / "submitted").read_text().strip()


def test_a_plain_srun_fails_in_a_job_that_training_submits(slurm, tmp_path):
    """The control for the next test: what a job inherits here is enough to break it."""
    words = ["--mem=1G", "--wrap", "srun true"]
    assert_completes(slurm, slurm.run("sbatch", "--parsable", *words, cwd=tmp_path))
    assert slurm.wait_for(submit_from_training(slurm, tmp_path, *words))[0] == "FAILED"


@pytest.mark.parametrize("script", VARIABLES)
def test_a_job_that_training_submits_converts(slurm, case, tmp_path, script):
    trained = case("llama-full")
    cpus = "--cpus-per-task=1"  # srun cannot bind a task to CPUs that the nodes only claim to have
    words = [cpus, LAUNCH / script, *trained.arguments(), "--max-shard-size", "8KB", "-o", "my $out"]
    assert_completes(slurm, submit_from_training(slurm, tmp_path, *words, **VARIABLES[script]))
    assert_same_model(trained, tmp_path / "my $out")


def test_a_watch_job_that_training_submits_converts_and_ends(slurm, case, tmp_path):
    trained = case("llama-full")
    words = [LAUNCH / "slurm-watch.sbatch", trained.checkpoint.parent, "--base", trained.base, "-o", "converted"]
    assert_completes(slurm, submit_from_training(slurm, tmp_path, *words, IDLE_TIMEOUT="5"))
    assert_same_model(trained, tmp_path / "converted" / f"hf-{trained.checkpoint.name}")


def test_a_conversion_starts_once_training_has_saved(slurm, case, tmp_path):
    trained = case("llama-full")
    save = shlex.join(["cp", "-r", str(trained.checkpoint), "saved"])
    training = slurm.run("sbatch", "--parsable", "--hold", "--wrap", save, cwd=tmp_path)
    words = [training, "saved", "--base", trained.base, "-o", "out"]
    job = slurm.run(LAUNCH / "slurm-after-training.sh", *words, cwd=tmp_path)
    assert slurm.run("squeue", "--noheader", "--format=%T", f"--jobs={job}") == "PENDING"
    slurm.run("scontrol", "release", training)
    assert_completes(slurm, job)
    assert_same_model(trained, tmp_path / "out")


def test_a_failed_training_job_cancels_the_conversion(slurm, tmp_path):
    training = slurm.run("sbatch", "--parsable", "--wrap", "false", cwd=tmp_path)
    job = slurm.run(LAUNCH / "slurm-after-training.sh", training, "run", cwd=tmp_path)
    assert slurm.wait_for(job)[0] == "CANCELLED"
