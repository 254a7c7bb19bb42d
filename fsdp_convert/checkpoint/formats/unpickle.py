"""Reading pickles without running them: every class or function that one names becomes an inert record."""

import gc
import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_EXPECTED = re.compile(r"(torch|pathlib|numpy|_codecs|copyreg|copy_reg|uuid)(\..*)?")


class Inert:
    """Holds the arguments and the state that a pickle gave, and does nothing with them."""

    __slots__ = ("args", "state")
    module = kind = ""
    args: tuple[Any, ...]
    state: Any

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, whether its class has slots or not."""
        state = getattr(self, "state", None)
        parts = state if isinstance(state, tuple) else (state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class Foreign(Inert):
    """An object of a class that checkpoints have no need of, such as a trainer's settings."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Foreign":
        return super().__new__(cls)

    def _ignore(self, *args: Any) -> None:
        pass

    __setitem__ = append = extend = add = __call__ = _ignore


class _Dict(dict[Any, Any]):
    """OrderedDict and its kin. A state dict's `_metadata` attribute is dropped."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*(arg for arg in args if isinstance(arg, list | dict)))

    def __setstate__(self, state: Any) -> None:
        pass


class _Attribute(Inert):
    """`getattr`, by which pickles name nested classes. It looks nothing up."""

    def __new__(cls, owner: Any, name: str) -> Any:
        return _stand_in(Inert, "torch", name)


class _Record(Inert):
    """A named tuple. Pickles make those without calling `__init__`."""

    __slots__ = ()

    def __new__(cls, *args: Any) -> "_Record":
        record = super().__new__(cls)
        record.args = args
        return record


def _stand_in(base: type[Inert], module: str, name: str) -> type[Inert]:
    return type("StandIn", (base,), {"__slots__": (), "module": module, "kind": name})


_PLAIN: dict[tuple[str, str], Any] = {
    ("torch", "Size"): tuple,
    **{("collections", name): _Dict for name in ("OrderedDict", "defaultdict", "Counter")},
    **{("builtins", kind.__name__): kind for kind in (set, frozenset, list, dict, tuple, int, float, complex)},
    ("builtins", "getattr"): _Attribute,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: io.BytesIO, place: Place, lenient: bool, storage: Callable[[Any], Any] | None) -> None:
        super().__init__(data, encoding="utf-8")
        self._place, self._lenient, self._storage = place, lenient, storage

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if plain := _PLAIN.get(("builtins" if module == "__builtin__" else module, name)):
            return plain
        if _EXPECTED.fullmatch(module):
            return _stand_in(_Record if name == "ShardOrderEntry" else Inert, module, name.rpartition(".")[2])
        if self._lenient:
            return _stand_in(Foreign, module, name)
        raise refusal(self._place, f"{module}.{name}")

    def persistent_load(self, key: Any) -> Any:
        if self._storage is None:
            raise ValueError("it refers to a storage")
        return self._storage(key)


def refusal(place: Place, name: str) -> CheckpointError:
    return CheckpointError(
        f"{place} holds a pickle of {name}, where a checkpoint has only tensors and their layout. "
        "Nothing was run. The file is damaged, or was made to run code: get it again from a source that you trust."
    )


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Matches a stretch of opcodes that can claim little memory."""
    sized: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        if opcode.name not in ("STOP", "LONG_BINPUT", "PUT", "EXT1", "EXT2", "EXT4"):
            size = opcode.arg.n if opcode.arg else 0
            sized[size] = sized.get(size, b"") + re.escape(opcode.code.encode("latin-1"))
    short = b"(?:" + b"|".join(re.escape(bytes([n])) + b".{%d}" % n for n in range(256)) + b")"
    forms = [b"[%s]+" % sized[0], *(b"[%s].{%d}" % (codes, size) for size, codes in sized.items() if size > 0)]
    forms += [b"[%s]%s" % (sized[pickletools.TAKEN_FROM_ARGUMENT1], short), b"r..[\x00-\x0f]\x00"]
    return re.compile(b"(?:" + b"|".join(forms) + b"){0,4096}", re.DOTALL)


def _check_opcodes(data: bytes, at: int) -> None:
    """The unpickler allocates whatever a memo index or a length asks for, so bound both by the pickle's size."""
    skip, stream = _harmless_opcodes().match, io.BytesIO(data)
    while stretch := skip(data, at):
        stream.seek(stretch.end())
        opcode, argument, _ = next(pickletools.genops(stream))
        if opcode.name == "STOP":
            return
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > len(data)):
            raise ValueError(f"it has an impossible {opcode.name} instruction")
        at = stream.tell()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of small objects are made at once, and collecting among them would take most of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def unpickle(
    data: bytes, place: Place, *, start: int = 0, lenient: bool = False, storage: Callable[[Any], Any] | None = None
) -> tuple[Any, int]:
    """The object at `start`, and where its pickle ends. Unless `lenient`, an unexpected class is refused."""
    _check_opcodes(data, start)
    stream = io.BytesIO(data)
    stream.seek(start)
    with collector_paused():
        return _Unpickler(stream, place, lenient, storage).load(), stream.tell()
