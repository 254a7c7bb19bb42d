"""A real SLURM cluster of two nodes on this machine.

SLURM listens on every interface, so it runs in a network namespace that has only loopback. Its process namespace ends
every daemon and job with the cluster.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "unshare", "nsenter", "ip")
NAMESPACES = ("unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child")
TIMEOUT = 240

# The nodes claim the CPUs and memory that the scripts ask for.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=16 RealMemory=70000
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=16 RealMemory=70000
PartitionName=all Nodes=ALL Default=YES DefMemPerCPU=100
"""
START = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # SLURM resolves no IPv4 address while 127.0.0.1 is the only one
hostname localhost
mkdir state node1 node2
mungekey --keyfile munge.key
munged --force --key-file munge.key --socket "$PWD/munge.socket" \
    --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed" --log-file "$PWD/munge.log"
slurmctld -D &
slurmd -D -N node1 &
slurmd -D -N node2 &
touch started
wait
"""


def wait_until(condition: Callable[[], object], describe: Callable[[], str]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.3)


class Cluster:
    def __init__(self, first_process: int, variables: dict[str, str]):
        self.enter = ["nsenter", f"--target={first_process}", "--net", "--uts"]
        self.variables = variables

    def run(self, *words: object, cwd: Path | None = None, **variables: str) -> str:
        command = [*self.enter, *map(str, words)]
        return subprocess.check_output(command, cwd=cwd, env=self.variables | variables, text=True).strip()

    def wait_for(self, job: str) -> tuple[str, str]:
        """The job's final state, and all that it printed."""

        def describe() -> str:
            return self.run("scontrol", "show", "job", job)

        wait_until(lambda: job not in self.run("squeue", "--noheader", "--format=%i").split(), describe)
        fields = dict(re.findall(r"(JobState|StdOut)=(\S+)", describe()))
        log = Path(fields["StdOut"])
        return fields["JobState"], log.read_text() if log.exists() else ""


@contextmanager
def running_slurm() -> Iterator[Cluster]:
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(absent)}: on Debian, install slurm-wlm, munge and iproute2")
    if os.geteuid() or subprocess.run([*NAMESPACES, "true"], check=False).returncode:
        pytest.skip("needs root, to run slurmd in namespaces of its own")

    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # pytest's folders are too long for a socket's path
        home = Path(folder)
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        variables = {name: value for name, value in os.environ.items() if not re.match("SLURM_|SBATCH_|SRUN_", name)}
        variables |= {"SLURM_CONF": str(home / "slurm.conf"), "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
        with (home / "log").open("w") as log:
            daemons = subprocess.Popen(
                [*NAMESPACES, "bash", "-ec", START], cwd=home, env=variables, stdout=log, stderr=log
            )
        try:
            describe = (home / "log").read_text
            wait_until(lambda: (home / "started").exists() or daemons.poll() is not None, describe)
            assert daemons.poll() is None, describe()
            cluster = Cluster(psutil.Process(daemons.pid).children()[0].pid, variables)
            wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%D %T") == "2 idle", describe)
            yield cluster
        finally:
            daemons.kill()
            daemons.wait()
