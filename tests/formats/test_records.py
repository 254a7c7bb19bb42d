"""The scanner of `.metadata` records gives what the plain unpickler and torch's own classes give."""

import hashlib
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import metadata as stock
from torch.distributed.checkpoint.filesystem import _StorageInfo

from fsdp_convert import CheckpointError
from fsdp_convert.formats.dcp import read_dcp, records
from fsdp_convert.formats.dcp.folder import Index
from fsdp_convert.formats.unpickle import Unpickler
from tests.checkpoint.test_untrusted import mutations
from tests.formats.test_unpickle import place
from tests.training.synthetic import by_rows, write_dcp

_OFFSETS = [0, 0x94, 0x7562, 65_536, (1 << 31) - 1, 1 << 31, (1 << 39) + 0x94, 1 << 50]


def metadata_of(shapes, world_size, *, gathered=True, copies=1, transforms=None) -> stock.Metadata:
    """An index of tensors cut by rows. A shape of None stands for a value that is no tensor.

    Real ranks' results are `gathered` through pickles, so that they share no strings. A rank has `copies` chunks.
    """
    entries, results = {}, [[] for _ in range(world_size)]
    files = [f"__{rank}_0.distcp" for rank in range(world_size)]
    for key, shape in shapes.items():
        if shape is None:
            entries[key] = stock.BytesStorageMetadata()
            results[0].append((stock.MetadataIndex(key), _StorageInfo(files[0], 7, 9)))
            continue
        entries[key] = stock.TensorStorageMetadata(stock.TensorProperties(torch.float32), torch.Size(shape), [])
        for number, starts, sizes in by_rows(key, shape, world_size * copies):
            entries[key].chunks.append(stock.ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes)))
            own, extra = results[number // copies], (list(transforms),) if transforms else ()
            offset = _OFFSETS[(number + len(own)) % len(_OFFSETS)] + len(own)
            blob = _StorageInfo(files[number // copies], offset, 700 + 4 * torch.Size(sizes).numel(), *extra)
            if 0 not in sizes or len(key) % 2:
                own.append((stock.MetadataIndex(key, starts, number), blob))
    results = [pickle.loads(pickle.dumps(own)) if gathered else own for own in results]
    return stock.Metadata(entries, {key: (key,) for key in entries}, dict(pair for own in results for pair in own))


def listed(folder, scan):
    """Each key's chunks, as starts, sizes, file, offset and length."""
    index = Index(place(folder))
    index.add(place(folder / ".metadata"), scan=scan)
    index.finish()
    files, found = list(index.columns.files), {}
    for key in [*index.tensors, *index.values]:
        boxes = [(None, None)]
        if key in index.tensors:
            boxes = zip(*(side.tolist() for side in index.boxes(key, len(index.description(key)[0]))))
        blobs = index.blobs[index.rows(key)].tolist()
        found[key] = [(*box, files[file], offset, length) for box, (file, offset, length) in zip(boxes, blobs)]
    return found


def listed_by_torch(metadata):
    found = {}
    for key, entry in metadata.state_dict_metadata.items():
        chunks = getattr(entry, "chunks", None)
        boxes = [(None, None)] if chunks is None else [(list(c.offsets), list(c.sizes)) for c in chunks if all(c.sizes)]
        blobs = [metadata.storage_data[stock.MetadataIndex(key, starts)] for starts, _ in boxes]
        found[key] = [(*box, blob.relative_path, blob.offset, blob.length) for box, blob in zip(boxes, blobs)]
    return found


_NAMES = st.text(min_size=1, max_size=9) | st.from_regex(r"[a-z.\d]{1,60}", fullmatch=True) | st.just("long" * 70)
_SHAPES = st.sampled_from([None, (70_000,), (1 << 33, 2)]) | st.lists(
    st.sampled_from([1, 2, 7, 0x94, 300]), max_size=5
).map(tuple)


@pytest.mark.fuzz
@given(
    st.dictionaries(_NAMES, _SHAPES, min_size=1, max_size=8),
    st.sampled_from([1, 2, 3, 17, 150]),
    st.fixed_dictionaries(
        {"gathered": st.booleans(), "copies": st.integers(1, 2), "transforms": st.none() | st.just(["stream.zstd/1"])}
    ),
    st.sampled_from([2, 4, 4, 4, 5]),
    st.sampled_from([997, 1 << 20]),
)
def test_the_scanner_lists_what_torch_does(tmp_path_factory, shapes, world_size, form, protocol, block_bytes):

    metadata, folder = metadata_of(shapes, world_size, **form), tmp_path_factory.mktemp("index")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata, protocol))
    with mock.patch.multiple(records, _BLOCK_BYTES=block_bytes, _MAX_ITEM_BYTES=500):
        assert listed(folder, scan=True) == listed(folder, scan=False) == listed_by_torch(metadata)


_SAMPLE = pickle.dumps(metadata_of({"a.weight": (9, 2), "b.bias": (7,), "step": None, "c.weight": (9, 2)}, 4))


@pytest.mark.fuzz
@settings(max_examples=8 * settings().max_examples)
@given(mutations(_SAMPLE, len(_SAMPLE)))
def test_the_scanner_and_the_plain_reader_agree_on_a_damaged_index(tmp_path_factory, data):
    def outcome(scan):
        try:
            return listed(folder, scan)
        except Exception:
            return None

    ((folder := tmp_path_factory.mktemp("index")) / ".metadata").write_bytes(data)
    assert outcome(scan=True) == outcome(scan=False)


@pytest.mark.parametrize("form", [{}, {"gathered": False}, {"transforms": ["stream.zstd/1"]}], ids=str)
def test_the_scanner_makes_no_objects_for_most_records(tmp_path, monkeypatch, form):
    metadata = metadata_of({f"layers.{n}.weight": (1100, 3) for n in range(24)}, 110, **form)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    made = []
    monkeypatch.setattr(records, "Unpickler", lambda: made.append(Unpickler()) or made[-1])
    assert listed(tmp_path, scan=True) == listed_by_torch(metadata)
    assert len(made[0].memo) < made[0].memo_size / 8


def test_equal_tilings_are_shared_and_a_pickled_tensor_carries_only_its_own_chunks(tmp_path):
    def pickled_size(count):
        write_dcp({f"weight{n}": torch.full((16, 2), n) for n in range(count)}, tmp_path / f"{count:02}", 8)
        tensors = read_dcp(place(tmp_path / f"{count:02}")).tensors
        assert tensors["weight0"].starts is tensors["weight1"].starts
        data = pickle.dumps(tensors["weight1"])
        assert torch.equal(pickle.loads(data).read(), torch.full((16, 2), 1))
        return len(data)

    assert pickled_size(2) == pickled_size(20)


def test_steps_with_one_index_are_parsed_once_and_each_is_judged_by_its_own_files(tmp_path, monkeypatch):
    for step in range(4):
        write_dcp({"shared_weight": torch.full((6, 2), step)}, tmp_path / f"step-{step}", 2)
    made = []
    monkeypatch.setattr(records, "Unpickler", lambda: made.append(Unpickler()) or made[-1])
    first = read_dcp(place(tmp_path / "step-0"))
    made.clear()
    second = read_dcp(place(tmp_path / "step-1"))
    assert not made
    assert first.digest != second.digest == hashlib.sha256((tmp_path / "step-1/.metadata").read_bytes()).hexdigest()
    assert torch.equal(second.tensors["shared_weight"].read(), torch.full((6, 2), 1))

    for name in ("step-2/__1_0.distcp", "step-3/.metadata"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
        with pytest.raises(CheckpointError, match=name):
            read_dcp(place((tmp_path / name).parent))
