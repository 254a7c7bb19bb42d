"""Under torchrun the ranks share the checks' reading."""

from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers as tf

import fsdp_convert
from fsdp_convert.libraries.transformers.inputs import TEXT
from fsdp_convert.storage.store import LocalStore
from tests.checks.outputs import passed
from tests.distributed.launcher import launch
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.synthetic import write_trainer_checkpoint

RANKS = 4


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 515, "num_key_value_heads": 2, "vocab_size": 301}
    bench = Bench(tmp_path_factory.mktemp("sharing")).publish(models.llama(**sizes))
    live, ids = bench.train(), models.tokenizer()(TEXT, return_tensors="pt").input_ids[:, :16]
    write_trainer_checkpoint(live.state_dict(), bench.checkpoint)
    bench.loss = live(ids, labels=ids).loss.item()
    return bench


def _convert_counting(bench, level, failing_rank=None):
    """The report's checks, and how many bytes this rank read of the output."""
    read, read_into = Counter(), LocalStore.read_into
    mlp, forward = tf.models.llama.modeling_llama.LlamaMLP, tf.models.llama.modeling_llama.LlamaMLP.forward

    def counted(self, path, offset, buffers):
        read[Path(path).is_relative_to(Path.cwd())] += sum(map(len, buffers))
        read_into(self, path, offset, buffers)

    LocalStore.read_into = counted
    mlp.forward = lambda self, x: 1 / 0 if dist.get_rank() == failing_rank else forward(self, x)
    report = fsdp_convert.convert(bench.checkpoint, base=bench.base, output="out", verify=level, distributed=True)
    return passed(report), read[True] / report.size


@pytest.mark.parametrize(("level", "passes"), [("forward", 1), pytest.param("full", 3, marks=pytest.mark.slow)])
def test_each_rank_reads_about_its_share_of_the_output(bench, tmp_path, level, passes):
    results = launch([tmp_path] * RANKS, _convert_counting, bench, level).succeeded().values
    assert f"loss {bench.loss:.2f}" in results[0][0]["forward"]
    assert results[0][1] < 1.4 * passes / RANKS
    assert all(share > 0.7 / RANKS for _, share in results)


def test_when_one_rank_fails_the_first_runs_the_check_alone(bench, tmp_path):
    (checks, share), _ = launch([tmp_path] * 2, _convert_counting, bench, "forward", 1).succeeded().values
    assert f"loss {bench.loss:.2f}" in checks["forward"] and share > 0.9
