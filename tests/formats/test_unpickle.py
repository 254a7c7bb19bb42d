"""The unpickler agrees with Python's on plain data, and input past a limit is refused early."""

import json
import os
import pickle
import tracemalloc
from collections import Counter, OrderedDict, defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.formats.dcp import read_dcp
from fsdp_convert.formats.safetensors_files import read_safetensors
from fsdp_convert.formats.unpickle import unpickle
from fsdp_convert.storage.store import LocalStore, Place
from fsdp_convert.tensors.dtypes import element_type
from tests.checkpoint.reading import weights
from tests.training.synthetic import write_dcp

_ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just("long" * 99)
_KEYS = _ATOMS | st.lists(_ATOMS, max_size=5).map(tuple)
_DATA = st.recursive(
    _ATOMS | st.sets(_KEYS, max_size=3) | st.frozensets(_KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_KEYS, inner),
    max_leaves=12,
)


def place(path):
    return Place(LocalStore(), str(path))


@pytest.mark.fuzz
@given(_DATA, st.integers(2, 5))
def test_plain_data_is_read_as_python_reads_it(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert unpickle(data + b"more") == ([value, value], len(data))


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_containers_of_a_state_dict_become_plain_ones(protocol):
    value = [OrderedDict(a=1), defaultdict(list, b=[2]), Counter({30: 1}), torch.Size([3, 4]), 1j]
    value[0]._metadata = {"": {"version": 1}}
    assert unpickle(pickle.dumps(value, protocol))[0] == value


def test_each_of_torchs_dtypes_is_read_with_its_width_and_kind():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        element, _ = unpickle(pickle.dumps(dtype))
        assert element == element_type(dtype)
        assert (element.dtype, element.itemsize) == (dtype, dtype.itemsize)
        assert element.is_floating_point == dtype.is_floating_point


def _hashed(tuple_opcodes: bytes) -> bytes:
    return b"\x80\x04}" + tuple_opcodes + b"Ns."


@pytest.mark.parametrize(
    "data",
    [
        _hashed(b")" + b"\x85" * 10**6),
        _hashed(b")" + b"".join(b"\x940j" + n.to_bytes(4, "little") + b"\x85" for n in range(10**5))),
        _hashed(b")" + b"".join(b"\x94h" + bytes([n]) + b"\x86" for n in range(60))),
        _hashed(b"(" * 10**5 + b"N" + b"t" * 10**5),
    ],
    ids=["deep", "deep through the memo", "exponentially wide", "deep through marks"],
)
def test_a_key_that_cannot_be_hashed_in_bounded_stack_and_time_is_refused(tmp_path, data):
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"\.metadata"):
        read_dcp(place(tmp_path))


def test_deep_lists_are_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x04" + b"]" * 200_000 + b"a" * 199_999 + b".")
    with pytest.raises(CheckpointError, match=r"\.metadata"):
        read_dcp(place(tmp_path))


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    (file := tmp_path / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        read_json(place(file))
    file.write_text('{"a":' * 100 + "1" + "}" * 100)
    assert read_json(place(file)) == json.loads(file.read_text())


@pytest.mark.parametrize(
    ("sizes", "read", "file"),
    [
        ({".metadata": 2 << 30}, read_dcp, ".metadata"),
        ({".metadata": 65 << 30}, read_dcp, ".metadata"),
        ({"other/.metadata": 2 << 30, "other/__0_0.distcp": 9 << 30}, lambda at: read_dcp(at / "other"), ".metadata"),
        ({"config.json": 2 << 30}, lambda at: read_json(at / "config.json"), "config.json"),
        ({"model.safetensors": 2 << 30}, lambda at: read_safetensors([at / "model.safetensors"]), "model.safetensors"),
    ],
)
def test_a_huge_index_is_refused_in_little_memory(tmp_path, sizes, read, file):
    (write_dcp(weights(), tmp_path) / "other").mkdir()
    (tmp_path / "model.safetensors").write_bytes((1 << 30).to_bytes(8, "little"))
    for name, size in sizes.items():
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=file):
            read(place(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
        for name in sizes:
            (tmp_path / name).unlink()
