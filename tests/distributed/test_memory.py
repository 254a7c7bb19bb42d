"""Available memory under the limits that schedulers and containers set."""

import psutil
import pytest

from fsdp_convert.storage.machine import available_memory

V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n"}
V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "inactive_file 0\ntotal_active_file 100\ntotal_inactive_file 200\n",
}


def machine(root, membership, cgroups):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(membership)
    for name, files in cgroups.items():
        (folder := root / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, value in files.items():
            (folder / file).write_text(f"{value}".rstrip() + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "cgroups"),
    [
        pytest.param("0::/\n", {"": V2}, id="v2 container"),
        pytest.param("0::/job/step\n", {"job": V2, "job/step": V2 | {"memory.max": "max"}}, id="v2 SLURM"),
        pytest.param("4:memory:/docker/abc\n0::/\n", {"memory": V1}, id="v1 container"),
        pytest.param(
            "5:cpu:/\n4:hugetlb,memory:/job/step\n",
            {"memory/job": V1, "memory/job/step": V1 | {"memory.limit_in_bytes": 2**63 - 4096}},
            id="v1 SLURM",
        ),
    ],
)
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, membership, cgroups):
    assert available_memory(machine(tmp_path, membership, cgroups)) == 400


def test_without_a_limit_the_nodes_memory_counts(tmp_path, monkeypatch):
    node = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: node)
    assert available_memory(tmp_path) == node.available
    assert available_memory(machine(tmp_path, "0::/\n", {"": V2 | {"memory.max": "max"}})) == node.available
