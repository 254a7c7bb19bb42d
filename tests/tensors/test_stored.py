"""Stored tensors: chunks in any arrangement and any strides, read in place."""

import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import LocalStore, Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import same_values
from fsdp_convert.tensors.dtypes import element_type
from fsdp_convert.tensors.stored import Chunks, Extent, Storage, Stored
from tests.tensors.strategies import boxes, numbered, shapes, tilings


class _InOneFile(Chunks):
    """Each chunk is a view into a larger storage, with its dimensions in the given order."""

    def __init__(self, file: Path, tensor: torch.Tensor, pieces: list[Box], order: list[int], margin: int) -> None:
        data, self.place, self.chunks = b"", Place(LocalStore(), str(file)), []
        for box in pieces:
            storage = torch.full([box.sizes[dim] + 2 * margin for dim in order], -1.0)
            view = storage.permute([order.index(dim) for dim in range(len(order))])
            view = view[Box((margin,) * len(order), box.sizes).slices].copy_(tensor[box.slices])
            block = storage.numpy().tobytes()
            self.chunks.append((len(data), len(block), zlib.crc32(block), view.storage_offset(), view.stride()))
            data += block
        file.write_bytes(data)

    def file(self, index):
        return self.place

    def locate(self, index, sizes):
        start, size, checksum, offset, strides = self.chunks[index]
        return Extent(Storage(self.place, start, size, checksum), offset, strides)


def stored(file: Path, tensor: torch.Tensor, pieces: list[Box], order=None, margin: int = 0) -> Stored:
    chunks = _InOneFile(file, tensor, pieces, list(order or range(tensor.dim())), margin)
    starts, sizes = zip(*pieces)
    return Stored("weight", tuple(tensor.shape), element_type(tensor.dtype), starts, sizes, chunks, chunks.place)


@pytest.mark.fuzz
@given(shapes, st.integers(0, 1), st.sampled_from([8, 64, 1 << 20]), st.data())
def test_any_box_is_read_from_any_chunks(tmp_path_factory, shape, margin, block_bytes, data):
    real, pieces, box = numbered(shape), data.draw(tilings(shape)), data.draw(boxes(shape))
    order = data.draw(st.permutations(range(len(shape))))
    tensor = stored(tmp_path_factory.mktemp("stored") / "file", real, [*pieces, pieces[0]], order, margin)
    tensor.chunks.block_bytes = block_bytes
    assert torch.equal(tensor.read(box), real[box.slices])
    assert torch.equal(tensor.read(dtype=torch.float64), real.double())
    assert tensor.release()["checksummed"] == sum(piece.numel > 0 for piece in pieces)


@pytest.mark.parametrize("at", [0, 95], ids=["in the part that was read", "in the rest"])
def test_a_flipped_bit_anywhere_in_a_chunk_fails_its_checksum(tmp_path, at):
    tensor = stored(tmp_path / "file", numbered((6, 4)), [Box.whole((6, 4))])
    data = bytearray((tmp_path / "file").read_bytes())
    data[at] ^= 1
    (tmp_path / "file").write_bytes(data)
    tensor.read(Box((0, 0), (2, 4)))
    with pytest.raises(CheckpointError, match="weight fail the checksum"):
        tensor.release()


@pytest.mark.parametrize("rows", [[(0, 2), (3, 3)], [(0, 4), (3, 3)], [(0, 3)]], ids=["gap", "overlap", "short"])
def test_chunks_that_do_not_tile_are_refused(tmp_path, rows):
    with pytest.raises(CheckpointError, match="gaps or overlap"):
        stored(tmp_path / "file", numbered((6, 4)), [Box((start, 0), (size, 4)) for start, size in rows])


def test_equal_values_are_told_from_unequal_ones_however_they_are_cut(tmp_path):
    real, whole, halves = numbered((6, 4)), [Box.whole((6, 4))], [Box((0, 0), (6, 2)), Box((0, 2), (6, 2))]
    first = stored(tmp_path / "first", real, whole)
    assert same_values(first, stored(tmp_path / "same", real, whole))
    assert same_values(first, stored(tmp_path / "recut", real, halves))
    assert not same_values(first, stored(tmp_path / "other", real.flip(0), whole))


def test_sampling_reads_only_the_rows_asked_for_and_leaves_the_checksum_to_come(tmp_path, monkeypatch):
    real, lengths, read_into = numbered((64, 4)), [], LocalStore.read_into
    tensor = stored(tmp_path / "file", real, [Box.whole((64, 4))])
    monkeypatch.setattr(LocalStore, "read_into", lambda *args: lengths.append(len(args[3][0])) or read_into(*args))
    assert (tensor.file(0).name, tensor.checksum(0)) == ("file", zlib.crc32(real.numpy().tobytes()))
    assert torch.equal(tensor.read(Box((9, 0), (2, 4))), real[9:11])
    assert torch.equal(tensor.read(), real)
    assert tensor.release()["checksummed"] == 1
    assert lengths == [2 * 4 * 4, 64 * 4 * 4]
