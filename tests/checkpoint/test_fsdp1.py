"""The saves of FSDP1, made by real ranks: flat parameters and ShardedTensors."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdp_convert
from fsdp_convert.errors import ModelError
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.ranks import run_on_ranks

LOCAL, SHARDED = StateDictType.LOCAL_STATE_DICT, StateDictType.SHARDED_STATE_DICT
# With this width no tensor ends on a 16-byte boundary, so alignment moves nearly all of them.
ODD = partial(models.llama, hidden_size=10, num_attention_heads=1)
HALF = MixedPrecision(param_dtype=torch.bfloat16)
SAVES = {
    "flat": (ODD, LOCAL, {}),
    "flat and tied": (partial(ODD, tie_word_embeddings=True), LOCAL, {}),
    "original parameters": (ODD, LOCAL, {"use_orig_params": True}),
    "original parameters in mixed precision": (ODD, LOCAL, {"use_orig_params": True, "mixed_precision": HALF}),
    "no unit at the root": (ODD, LOCAL, {"auto_wrap_policy": lambda module, recurse, **_: True}),
    "flat in DCP": (ODD, LOCAL, {}),
    "sharded tensors": (ODD, SHARDED, {}),
    "sharded tensors in DCP": (ODD, SHARDED, {"use_orig_params": True}),
    "experts": (models.mixtral, LOCAL, {}),
}


def _save_all(root: Path) -> None:
    for name, (build, form, options) in SAVES.items():
        model, folder = build(), root / name
        (folder / "saved").mkdir(parents=True, exist_ok=True)
        for seed, role in enumerate(("base", "truth")):
            models.randomized(model, seed).save_pretrained(folder / role)
        policy = ModuleWrapPolicy([type(model.model.layers[0])])
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **{"auto_wrap_policy": policy} | options)
        with FullyShardedDataParallel.state_dict_type(model, form):
            state = model.state_dict()
        if name.endswith("DCP"):
            dcp.save({"model": state}, checkpoint_id=folder / "saved")
        else:
            torch.save(state, folder / "saved" / f"pytorch_model_fsdp_rank{dist.get_rank()}.bin")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp1")
    run_on_ranks(3, _save_all, root, env={"CUDA_VISIBLE_DEVICES": ""})
    return root


@pytest.mark.parametrize("name", [name for name in SAVES if name != "experts"])
def test_a_save_gives_back_the_model(saves, tmp_path, name):
    folder = saves / name
    report = fsdp_convert.convert(folder / "saved", base=folder / "base", output=tmp_path / "out", verify="tensors")
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), tensors_on_disk(folder / "truth"))
    assert ("flat-order-assumed" in codes(report, "assumption")) == (SAVES[name][1] == LOCAL)


def test_flat_parameters_refuse_a_base_of_another_size(saves, tmp_path):
    ODD(vocab_size=70).save_pretrained(tmp_path / "base")
    with pytest.raises(ModelError, match=r"flat_param.*--base"):
        fsdp_convert.convert(saves / "flat" / "saved", base=tmp_path / "base", output=tmp_path / "out")


def test_flat_experts_are_refused_since_their_order_depends_on_the_version(saves, tmp_path):
    with pytest.raises(ModelError, match=r"experts.*SHARDED_STATE_DICT"):
        fsdp_convert.convert(saves / "experts" / "saved", base=saves / "experts" / "base", output=tmp_path / "out")
