"""What file times and the optimizer show about a save, with no alarm on sound ones."""

import itertools
import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.checkpoint.reading import opened, texts, write_step
from tests.training import loop, models
from tests.training.ranks import run_on_ranks

NOON = 1_700_000_000


def warnings(path):
    return texts(note for note in opened(path)[1] if note.kind == "warning")


def set_times(files, times):
    for file, time in zip(files, times):
        os.utime(file, (NOON + time,) * 2)


@pytest.fixture
def files(tmp_path):
    """The index, three shards and trainer_state.json."""
    step = write_step(tmp_path, 4)
    return [*sorted((step / "pytorch_model_fsdp_0").iterdir()), step / "trainer_state.json"]


@pytest.mark.parametrize(
    ("times", "late"),
    [
        ((2, 0, 3600, 1, 3), "__1_0.distcp in"),
        ((2, 3600, 3605, 1, 3), "__0_0.distcp, __1_0.distcp in"),
        ((2, 0, 3600, 1, 900_000), "__1_0.distcp in"),
    ],
)
def test_shards_far_newer_than_the_index_and_the_others_are_named(files, tmp_path, times, late):
    set_times(files, times)
    assert late in warnings(tmp_path)


def test_a_slow_copy_in_any_order_and_a_slow_save_draw_no_warning(files, tmp_path):
    slow_save, edited_later = (7201, 0, 1, 7200, 7202), (2, 0, 0, 1, 900_000)
    for times in (*itertools.permutations(range(0, 9000, 1800)), slow_save, edited_later):
        set_times(files, times)
        assert not warnings(tmp_path), times


def _save_twice(folder):
    """Steps 2 and 5 of one run, as one DCP folder and as per-rank files. One layer is used only in the first step."""
    model = models.llama()
    loop.fsdp(model)
    optimizer = loop.adamw(model)
    loop.train(model, optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: model.model.layers[0].zero_grad())
    for step, more in ((2, 1), (5, 3)):
        loop.train(model, optimizer, more)
        state, moments = get_state_dict(model, optimizer)
        dcp.save({"model": state, "optim": moments}, checkpoint_id=folder / "dcp" / f"step_{step}")
        (own := folder / "ranks" / f"step_{step}").mkdir(parents=True, exist_ok=True)
        torch.save(state, own / f"model_world_size_3_rank_{dist.get_rank()}.pt")
        torch.save(optimizer.state_dict(), own / f"optim_world_size_3_rank_{dist.get_rank()}.pt")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    run_on_ranks(3, _save_twice, folder)
    return folder


@pytest.mark.parametrize(("form", "file"), [("dcp", "__1_0.distcp"), ("ranks", "optim_world_size_3_rank_1.pt")])
def test_a_rank_from_another_step_is_named_and_an_unused_layer_is_not(saves, tmp_path, form, file):
    step = shutil.copytree(saves / form / "step_5", tmp_path / "step_5")
    assert not warnings(step)
    shutil.copy2(saves / form / "step_2" / file, step / file)
    assert f"step 2 in {file}" in warnings(step)


@pytest.mark.parametrize(
    ("state", "warns"),
    [({"global_step": 2}, True), ({"global_step": 2, "episode": 64}, False), ({"global_step": 500}, False)],
    ids=["ahead", "several updates a step", "restarted"],
)
def test_only_an_optimizer_that_is_ahead_of_its_step_draws_a_warning(saves, tmp_path, state, warns):
    step = shutil.copytree(saves / "dcp" / "step_5", tmp_path / "saved")
    (step / "trainer_state.json").write_text(json.dumps(state))
    assert ("has made 5 updates" in warnings(step)) == warns


def test_a_damaged_optimizer_does_not_cost_the_weights(tmp_path):
    (write_step(tmp_path, 4) / "optimizer.pt").write_bytes(b"PK\x03\x04 cut short")
    assert not opened(tmp_path)[1]
