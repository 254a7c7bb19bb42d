"""Which processes count as torchrun's ranks."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.assertions import assert_same_model

RANK = {"TORCHELASTIC_RUN_ID": "job", "RANK": "0", "MASTER_PORT": "29500"}
ASK = shlex.join([sys.executable, "-c", "from fsdp_convert.distributed.launch import *; print(under_torchrun())"])
RUN = "import subprocess, sys; subprocess.run(sys.argv[1], shell=True)"
# Mapping torch's library stands in for the seconds that importing it takes.
LOAD_TORCH = (
    f"import mmap; file = open({str(Path(torch.__file__).parent / 'lib/libtorch_cpu.so')!r}, 'rb'); "
    "library = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ); "
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(code, then):
    return shlex.join([sys.executable, "-c", code, then])


@pytest.mark.parametrize(
    ("line", "is_rank"),
    [
        pytest.param(f"exec {ASK}", True, id="directly"),
        pytest.param(f"{ASK}; true", True, id="shell wrapper"),
        pytest.param(python(RUN, ASK), True, id="python wrapper"),
        pytest.param(python(LOAD_TORCH + RUN, ASK), False, id="child of training"),
        pytest.param(
            "exec " + python(LOAD_TORCH + RUN + "; print(input())", f"(sleep 0.2; {ASK} >answer) &") + " <>answer",
            False,
            id="background child of training",
        ),
        pytest.param(python(LOAD_TORCH + RUN, f"MASTER_PORT=29501 {ASK}"), True, id="another torchrun within training"),
        pytest.param(f"unset TORCHELASTIC_RUN_ID; {ASK}", False, id="a scheduler's RANK"),
    ],
)
def test_only_what_torchrun_started_is_a_rank(tmp_path, line, is_rank):
    os.mkfifo(tmp_path / "answer")
    settings = {"cwd": tmp_path, "env": os.environ | RANK, "start_new_session": True, "timeout": 60}
    assert subprocess.check_output(line, shell=True, text=True, **settings).strip() == str(is_rank)


def torchrun(folder, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.check_output([*launcher, "--nproc-per-node=2", *words], cwd=folder, text=True, timeout=400)


@pytest.mark.slow
def test_a_wrapper_script_shares_each_of_its_conversions(case, tmp_path):
    convert = shlex.join([sys.executable, "-m", "fsdp_convert", str(case("llama-full").checkpoint), "--raw", "--json"])
    stdout = torchrun(tmp_path, "--no-python", "sh", "-ec", f"{convert} -o one; {convert} -o two; true")
    assert stdout.count('"written"') == len(stdout.splitlines()) == 2


@pytest.mark.slow
def test_a_child_of_a_training_rank_converts_alone(case, tmp_path):
    (tmp_path / "train.py").write_text(
        "import subprocess, sys, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1:\n"
        "    subprocess.run([sys.executable, '-m', 'fsdp_convert', *sys.argv[1:]], check=True)\n"
        "dist.barrier()\n"
    )
    assert "wrote" in torchrun(tmp_path, "train.py", *map(str, case("llama-full").arguments()), "-o", "out")
    assert_same_model(case("llama-full"), tmp_path / "out")
