"""The cases are what they claim to be, as judged by stock torch, transformers and PEFT alone."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.training.assertions import assert_same_adapter, assert_same_logits, assert_same_model, assert_same_tensors
from tests.training.catalog import ADAPTER_CASES, MODEL_CASES
from tests.training.ranks import RankFailed, run_on_ranks
from tests.training.synthetic import write_dcp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def load_with_stock_dcp(folder, like, prefix=""):
    state = {prefix + name: torch.zeros_like(tensor) for name, tensor in like.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix(prefix): tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("llama-full", "model."),
        ("llama-mixed-precision", "model."),
        ("t5-added-tokens", "model."),
        ("mixtral", "model."),
        ("deberta-mlm-save-state", "model."),
        ("neox-lora-train-save-state", "model."),
        ("dcp-app-state", "app.model."),
        ("composer", "state.model.model."),
        ("value-head", "model.pretrained_model."),
        ("hsdp", "model."),
        ("fsdp-tp", "model."),
        ("custom-module", "model."),
    ],
)
def test_stock_dcp_loads_the_live_weights(case, name, prefix):
    live = case(name).state()
    assert_same_tensors(load_with_stock_dcp(case(name).shards, live, prefix), live)


def test_stock_dcp_loads_the_live_optimizer_state(case):
    saved = case("llama-full")
    live = {name.replace("::", "."): tensor for name, tensor in saved.optimizer_state().items()}
    assert len(live) == 3 * len(saved.state())
    assert_same_tensors(load_with_stock_dcp(saved.checkpoint / "optimizer_0", live, "optimizer.state."), live)


def test_each_step_of_a_run_has_its_own_truth(case):
    run = case("run-folder")
    live = run.variant("step-4").state()
    assert_same_tensors(load_with_stock_dcp(run.checkpoint / "checkpoint-4/pytorch_model_fsdp_0", live, "model."), live)
    with pytest.raises(AssertionError):
        assert_same_tensors(run.state(), live)


@pytest.mark.parametrize("name", MODEL_CASES + ADAPTER_CASES)
def test_the_truth_gives_the_live_logits_and_the_untrained_model_does_not(case, name):
    saved = case(name)
    assert_same_model(saved, saved.truth / "model")
    if saved.lora:
        assert_same_adapter(saved, saved.truth / "adapter")
    untrained = saved.untrained()
    with pytest.raises(AssertionError):
        assert_same_logits(saved, untrained)


def test_stock_dcp_loads_a_checkpoint_written_from_one_process(tmp_path):
    weights = {"matrix": torch.randn(5, 3), "row": torch.randn(1, 4).bfloat16(), "scalar": torch.tensor(7)}
    write_dcp({"model": weights, "epoch": 2}, tmp_path, world_size=4)
    assert len(list(tmp_path.glob("*.distcp"))) == 4
    assert_same_tensors(load_with_stock_dcp(tmp_path, weights, "model."), weights)


def sum_of_ranks(failing_rank=None):
    if dist.get_rank() == failing_rank:
        raise ValueError("this rank gives up")
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def test_ranks_return_their_results_in_order():
    assert run_on_ranks(3, sum_of_ranks) == [(0, 3), (1, 3), (2, 3)]


def test_a_failing_rank_ends_the_others_and_shows_its_error():
    with pytest.raises(RankFailed, match="this rank gives up"):
        run_on_ranks(2, sum_of_ranks, 1)
