"""The installed command, in a process of its own, prints nothing but its answer, up to its exit."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.assertions import assert_same_adapter, assert_same_model
from tests.training.versions import needs

pytestmark = pytest.mark.slow
SCRIPT = [Path(sys.executable).with_name("fsdp-convert")]
MODULE = [sys.executable, "-m", "fsdp_convert"]


@needs("accelerate", "1.16", "earlier versions cannot train under FSDP on CPU ranks")
@pytest.mark.parametrize(
    ("command", "name", "assert_same"),
    [(SCRIPT, "llama-full", assert_same_model), (MODULE, "neox-lora-train", assert_same_adapter)],
    ids=["script", "module"],
)
def test_a_conversion_prints_no_stray_line(case, tmp_path, command, name, assert_same):
    trained = case(name)
    words = [*command, *trained.arguments(), "-o", "out", "--json"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["status"] == "written"
    assert_same(trained, tmp_path / "out")
