import itertools
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import fsdp_convert
from fsdp_convert.engine import files
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.dtypes import raw_bytes


@pytest.fixture(autouse=True)
def _all_files_direct(tmp_path, monkeypatch):
    if not files.is_on_local_disk(tmp_path):
        pytest.skip("needs a temporary folder on ext4 or XFS")
    monkeypatch.setattr(files, "DIRECT_FROM_BYTES", 0)


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 81920, 1_000_003])
@pytest.mark.parametrize("seed", range(4))
def test_pieces_of_any_size_and_order_make_the_file(tmp_path, size, seed):
    chance = random.Random(seed)
    data = chance.randbytes(size)
    edges = sorted({0, size, *(chance.randrange(size) for _ in range(4**seed))})
    pieces = list(itertools.pairwise(edges))
    chance.shuffle(pieces)
    file = files.create(tmp_path / "file", size, direct=True)
    assert isinstance(file, files.DirectFile)

    def write(start, end):
        buffer = raw_bytes(files.aligned_buffer(end - start, start))
        buffer[:] = data[start:end]
        file.write(start, buffer)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, *zip(*pieces)))
    file.close()
    assert (tmp_path / "file").read_bytes() == data


@pytest.mark.parametrize(("start", "length"), [(0, 1_000_003), (4097, 300_000), (700_000, 300_003), (5, 10)])
def test_a_direct_read_gives_the_bytes_of_any_range(tmp_path, start, length):
    (tmp_path / "file").write_bytes(data := random.Random(0).randbytes(1_000_003))
    assert Place(files.DirectStore(), str(tmp_path / "file")).read(start, length) == data[start : start + length]


def test_a_direct_read_beyond_the_end_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(bytes(500_000))
    with pytest.raises(fsdp_convert.CheckpointError, match="shorter"):
        Place(files.DirectStore(), str(tmp_path / "file")).read(0, 500_001)


def test_an_archive_for_resuming_is_the_same_either_way(case, tmp_path, monkeypatch):
    trained = case("llama-full")
    fsdp_convert.prepare_resume(trained.checkpoint, base=trained.base, output=tmp_path / "direct")
    monkeypatch.setattr(files, "DIRECT_FROM_BYTES", 1 << 40)
    fsdp_convert.prepare_resume(trained.checkpoint, base=trained.base, output=tmp_path / "cached")
    assert zipfile.ZipFile(tmp_path / "direct/optimizer.pt").testzip() is None
    for name in ("optimizer.pt", "model.safetensors"):
        assert (tmp_path / "direct" / name).read_bytes() == (tmp_path / "cached" / name).read_bytes()
