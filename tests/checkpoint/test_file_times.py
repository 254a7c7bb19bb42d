"""What file times show about a save, with no alarm on sound ones."""

import itertools
import os

import pytest

import fsdp_convert
from tests.checkpoint.reading import write_step

NOON = 1_700_000_000


def late_shards(path):
    report = fsdp_convert.convert(path, output=path.parent / "unwritten", raw=True, dry_run=True)
    return "".join(note.text for note in report.notes if note.code == "late-shards")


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
        ((2, 0, 3600, 1, 3), "__1_0.distcp"),
        ((2, 3600, 3605, 1, 3), "__0_0.distcp, __1_0.distcp"),
        ((2, 0, 3600, 1, 900_000), "__1_0.distcp"),
    ],
)
def test_shards_far_newer_than_the_index_and_the_others_are_named(files, tmp_path, times, late):
    set_times(files, times)
    assert late in late_shards(tmp_path)


@pytest.mark.slow
def test_a_slow_copy_in_any_order_and_a_slow_save_draw_no_warning(files, tmp_path):
    slow_save, edited_later = (7201, 0, 1, 7200, 7202), (2, 0, 0, 1, 900_000)
    for times in (*itertools.permutations(range(0, 9000, 1800)), slow_save, edited_later):
        set_times(files, times)
        assert not late_shards(tmp_path), times


def test_a_damaged_optimizer_does_not_cost_the_weights(tmp_path):
    (write_step(tmp_path, 4) / "optimizer.pt").write_bytes(b"PK\x03\x04 cut short")
    assert fsdp_convert.convert(tmp_path, output=tmp_path.parent / "unwritten", raw=True, dry_run=True, strict=True)
