"""The scripts in `launch/`, run with stand-ins for SLURM's commands. `test_slurm.py` uses the real ones."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser

from fsdp_convert.cli.commands import commands
from tests.distributed.launcher import free_port
from tests.distributed.test_node_local import spread
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.slow
LAUNCH = Path(__file__).parents[2] / "launch"
SCRIPTS = sorted(path.name for path in LAUNCH.iterdir() if path.suffix in (".sh", ".sbatch"))
_ONE_WRITE = "import json, sys; sys.stdout.write(json.dumps(sys.argv[1:]) + chr(10))"  # the nodes share a pipe
STAND_INS = {
    # One task for each node, in that node's own folder if it has one.
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do
            (if [[ -d node-$node ]]; then cd "node-$node"; fi; SLURM_NODEID=$node exec "$@") &
            tasks+=($!)
        done
        trap 'kill "${tasks[@]}"' TERM
        for task in "${tasks[@]}"; do wait "$task"; done
    """,
    "sbatch": """
        while [[ $1 == --* ]]; do echo "$1" >>sbatch.log; shift; done
        exec bash "$@"
    """,
    "scontrol": 'tr , "\\n" <<<"$3"',
    "nvidia-smi": "exit 1",
    "show-rank": 'echo "${RANK:-none}"',
    "show-arguments": f"exec {sys.executable} -c '{_ONE_WRITE}' \"$@\"",
}


@pytest.fixture
def run(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (tools / name).write_text(f"#!/usr/bin/env bash\nset -e\n{text}\n")
        (tools / name).chmod(0o755)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "MASTER_"))} | {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "SLURM_JOB_ID": "31234",
        "SLURM_JOB_NODELIST": "127.0.0.1,127.0.0.1",
        "SLURM_JOB_NUM_NODES": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    def run_script(name, *words, status=0, **changes):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [LAUNCH / name, *map(str, words)]
        with subprocess.Popen(command, cwd=tmp_path, env=variables | changes, **pipes) as process:
            try:
                stdout, stderr = process.communicate(timeout=240)
            finally:
                process.terminate()
        assert process.returncode == status, stderr
        return stdout

    return run_script


def torchrun_arguments(line: str):
    words = json.loads(line)
    assert words[:2] == ["-m", "torch.distributed.run"]
    return get_args_parser().parse_args(words[2:])


def test_the_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([shellcheck, *SCRIPTS], cwd=LAUNCH, check=True)


def test_torchrun_converts_and_keeps_odd_names(case, run, tmp_path):
    trained = case("llama-full")
    stdout = run("torchrun.sh", *trained.arguments(), "-o", "my $out", "--json", "--max-shard-size", "8KB")
    assert json.loads(stdout)["status"] == "written"
    assert_same_model(trained, tmp_path / "my $out")


def test_two_agents_convert_a_node_local_checkpoint(case, run, tmp_path):
    first, second = spread(case("llama-full"), tmp_path, 2)
    nodes = {"SLURM_JOB_NUM_NODES": "2", "FIRST_NODE_PORT": str(free_port())}
    run("slurm-multi-node.sbatch", "run", "--base", "base", "-o", "out", **nodes)
    assert_same_model(case("llama-full"), first / "out")
    assert not (second / "out").exists()


def test_the_one_node_job_converts(case, run, tmp_path):
    run("slurm-one-node.sbatch", case("llama-full").checkpoint, "--raw", "-o", "out", RANKS_PER_NODE="1")
    assert (tmp_path / "out/model.safetensors").is_file()


def test_a_cpu_job_is_queued_after_the_training_job(case, run, tmp_path):
    run("slurm-after-training.sh", "4242;cluster", case("llama-full").checkpoint, "--raw", "-o", "out")
    assert {"--dependency=afterok:4242", "--clusters=cluster"} <= set((tmp_path / "sbatch.log").read_text().split())
    assert (tmp_path / "out/model.safetensors").is_file()


def test_a_job_that_a_training_rank_submits_converts_alone(run):
    assert run("slurm-cpu.sbatch", PYTHON="show-rank", RANK="3", TORCHELASTIC_RUN_ID="training") == "none\n"


def test_the_watch_job_starts_with_the_training_job_and_passes_valid_options(run, tmp_path):
    queueing = {"JOB_SCRIPT": str(LAUNCH / "slurm-watch.sbatch"), "DEPENDENCY": "after", "PYTHON": "show-arguments"}
    _, _, verb, *words = json.loads(run("slurm-after-training.sh", "4242", "run", "--base", "base", **queueing))
    given = commands.commands[verb].make_context(verb, words).params
    assert (verb, given["idle_timeout"], given["base"]) == ("watch", 7200, "base")
    assert "--dependency=after:4242" in (tmp_path / "sbatch.log").read_text().split()


def test_queueing_needs_a_job_id(run, tmp_path):
    run("slurm-after-training.sh", "run", "--raw", status=2)
    assert not (tmp_path / "sbatch.log").exists()


def test_a_failure_fails_the_job(run):
    run("slurm-cpu.sbatch", "checkpoint", "--no-such-flag", status=2)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("127.0.0.1", 21234, "1")),
        ({"MASTER_ADDR": "training-node", "MASTER_PORT": "29500"}, ("127.0.0.1", 21234, "1")),
        ({"FIRST_NODE_ADDR": "localhost", "FIRST_NODE_PORT": "80", "RANKS_PER_NODE": "gpu"}, ("localhost", 80, "gpu")),
    ],
)
def test_every_node_is_told_the_same_meeting_place(run, changes, expected):
    stdout = run("slurm-multi-node.sbatch", "run", PYTHON="show-arguments", SLURM_JOB_NUM_NODES="2", **changes)
    agents = [torchrun_arguments(line) for line in stdout.splitlines()]
    assert sorted(agent.node_rank for agent in agents) == [0, 1]
    assert {(agent.master_addr, agent.master_port, agent.nproc_per_node) for agent in agents} == {expected}


def test_the_container_recipe_copies_all_that_the_package_is_built_from():
    lines = [line.split() for line in (LAUNCH / "Dockerfile").read_text().splitlines() if line.startswith("COPY ")]
    copied = {source for line in lines for source in line[1:-1]}
    needed = re.findall(r'^(?:readme|license-files) = \[?"(.+?)"', (LAUNCH.parent / "pyproject.toml").read_text(), re.M)
    assert copied == {"pyproject.toml", "fsdp_convert", *needed}


def test_the_kubernetes_manifest_agrees_with_itself():
    service, job = yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    words = [word.replace("$(NODE_RANK)", "1") for word in container["command"][1:] + container["args"]]
    agent = get_args_parser().parse_args(words)
    assert int(agent.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert agent.master_addr == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    assert (agent.module, agent.training_script) == (True, "fsdp_convert")
