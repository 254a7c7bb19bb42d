"""The streamed `torch.save` files, and the check that reads an output back."""

import zipfile

import pytest
import torch

from fsdp_convert import VerificationError
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.resume.check import check_resume
from fsdp_convert.run import Run
from tests.resume.live import Live
from tests.training import models
from tests.training.assertions import assert_same_tensors


@pytest.fixture
def live(tmp_path):
    return Live.trained(tmp_path, build=models.tied_llama).save_sharded()


def read_back(live):
    run, options = Run(), SourceOptions(base=live.folder / "base")
    skeleton = run.skeleton(run.open_one_step(live.checkpoint, options).checkpoint(), options, Notes())
    return check_resume(run.place(live.output), skeleton)


def test_the_files_are_sound_zips_that_torch_maps_safely(live):
    live.prepare()
    for name in ("optimizer.bin", "pytorch_model.bin"):
        with zipfile.ZipFile(live.output / name) as archive:
            assert archive.testzip() is None
        loaded = torch.load(live.output / name, weights_only=True, mmap=True)
    assert_same_tensors(loaded, live.model.state_dict())
    assert loaded["lm_head.weight"].data_ptr() == loaded["model.embed_tokens.weight"].data_ptr()


def test_the_report_says_that_the_output_was_read_back(live):
    assert ("tensors", "passed") in [(check.name, check.status) for check in live.prepare().checks]


def swap_moments(saved):
    saved["state"][0], saved["state"][1] = saved["state"][1], saved["state"][0]


@pytest.mark.parametrize(
    ("file", "damage", "fault"),
    [
        ("pytorch_model.bin", lambda saved: saved.pop("lm_head.weight"), r"lm_head\.weight"),
        ("pytorch_model.bin", lambda saved: saved.update(head=torch.ones(1)), r"\bhead"),
        ("pytorch_model.bin", lambda saved: saved.update({"lm_head.weight": torch.ones(1)}), r"lm_head\.weight.*\[1\]"),
        ("optimizer.bin", lambda saved: saved["param_groups"][0]["params"].pop(), r"\[19\]"),
        ("optimizer.bin", swap_moments, r"model\.embed_tokens\.weight.*\[16, 16\]"),
    ],
)
def test_reading_back_finds_a_wrong_output(live, file, damage, fault):
    live.prepare()
    saved = torch.load(live.output / file)
    damage(saved)
    torch.save(saved, live.output / file)
    with pytest.raises(VerificationError, match=fault):
        read_back(live)
