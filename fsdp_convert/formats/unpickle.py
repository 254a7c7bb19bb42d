"""Reading pickles without running them: every class or function that one names becomes an inert record.

The opcodes are interpreted here because Python's own unpickler cannot be bounded. It allocates whatever a length or
a memo index asks for, crashes on a deeply nested key, and keeps every object that it has read until the end.
"""

import gc
import io
import pickletools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fsdp_convert.formats.contents import text
from fsdp_convert.tensors.dtypes import named_element_type

MAX_OBJECTS = 50_000_000
_MAX_STACK = 1 << 22
_MAX_TUPLE_WEIGHT = 1 << 26
_BYTES_BETWEEN_CHECKS = 1 << 20
_EXPECTED_MODULES = re.compile(r"(torch|pathlib|numpy|_codecs|copyreg|copy_reg|uuid)(\..*)?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")


class Stub:
    """Stands for a class, a function or an object. It holds the arguments and state that the pickle gave it."""

    __slots__ = ("args", "kind", "module", "state")

    def __init__(self, module: str, kind: str, args: tuple[Any, ...] = ()) -> None:
        self.module, self.kind, self.args = module, kind, args
        self.state: Any = None

    def __call__(self, *args: Any) -> "Stub":
        return Stub(self.module, self.kind, args)

    def __str__(self) -> str:
        return f"{self.module}.{self.kind}"

    @property
    def is_foreign(self) -> bool:
        """True for a class that checkpoints have no need of, such as a trainer's settings."""
        return not _EXPECTED_MODULES.fullmatch(self.module)

    @property
    def fields(self) -> dict[str, Any]:
        return attributes(self.state)


def attributes(state: Any) -> dict[str, Any]:
    """An object's attributes from its pickled state, whether its class has slots or not."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _size(values: Any) -> tuple[Any, ...]:
    if type(values) is not tuple:
        raise ValueError("a shape is not a tuple")
    return values


def _dict(*args: Any) -> dict[Any, Any]:
    return dict(*(arg for arg in args if isinstance(arg, list | dict)))


def _nested_class(owner: Any, name: str, default: Any = None) -> Stub:
    """Pickles name nested classes through `getattr`. This looks nothing up."""
    return Stub(getattr(owner, "module", "builtins"), text(name))


_PLAIN: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch", "Size"): _size,
    **{("collections", name): _dict for name in ("OrderedDict", "defaultdict", "Counter")},
    **{("builtins", kind.__name__): kind for kind in (set, frozenset, list, dict, int, float, complex)},
    ("builtins", "getattr"): _nested_class,
}


def _named(module: str, name: str) -> Any:
    if module == "torch" and (element := named_element_type(name)):
        return element
    module = "builtins" if module == "__builtin__" else text(module)
    return _PLAIN.get((module, name)) or Stub(module, name.rpartition(".")[2])


class UnknownReference(ValueError):
    """The pickle refers to an object that is not in the memo."""


class Unpickler:
    """Interprets one pickle, which may arrive in parts. Each `_op_` method carries out the opcode of its name."""

    def __init__(self, storage: Callable[[Any], Any] | None = None) -> None:
        self.stack: list[Any] = []
        self.memo: dict[int, Any] = {}
        self.memo_size = 0  # a caller that reads some records by itself adds the entries that they would have made
        self.pause_after: frozenset[str] = frozenset()  # `run` returns once it has built an object of such a class
        self.is_done = False
        self._storage = storage
        self._marks: list[int] = []
        self._tuple_weights: dict[int, int] = {}

    def run(self, data: bytes, at: int, stop: int) -> int:
        """Carry out some of the opcodes that begin before `stop`, and return the position of the next one."""
        steps, stream, stop = _STEPS, io.BytesIO(data), min(stop, at + _BYTES_BETWEEN_CHECKS)
        if max(len(self.stack), len(self._marks)) > _MAX_STACK or len(self.memo) > MAX_OBJECTS:
            raise ValueError(f"it holds more than {MAX_OBJECTS:,} objects, or {_MAX_STACK:,} in one tuple")
        while at < stop:
            width, step, argument = steps[data[at]]
            at += 1
            if width == 0:
                if step(self):
                    break
            elif width == 1:
                step(self, data[at])
                at += 1
            else:
                stream.seek(at)
                step(self, argument.reader(stream))
                at = stream.tell()
        return at

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _push_tuple(self, items: tuple[Any, ...]) -> None:
        """Hashing a tuple recurses without a limit. Weights double at each level, so they bound depth and size."""
        weight = 0
        for item in items:
            if type(item) is tuple:
                weight += 2 * (self._tuple_weights.get(id(item), 1) + len(item))
        if weight > _MAX_TUPLE_WEIGHT:
            raise ValueError("its tuples are nested without end")
        if weight:
            self._tuple_weights[id(items)] = weight
        self.stack.append(items)

    def _set_items(self, items: list[Any]) -> None:
        if type(target := self.stack[-1]) is not Stub:
            dict.update(target, zip(items[::2], items[1::2], strict=True))

    def _add_items(self, add: Callable[[Any, list[Any]], None], items: list[Any]) -> None:
        if type(target := self.stack[-1]) is not Stub:
            add(target, items)

    def _op_proto(self, _: int) -> None:
        pass

    def _op_stop(self) -> bool:
        self.is_done = True
        return True

    def _op_mark(self) -> None:
        self._marks.append(len(self.stack))

    def _op_pop(self) -> None:
        self.stack.pop()

    def _op_pop_mark(self) -> None:
        self._since_mark()

    def _op_memoize(self) -> None:
        self.memo[self.memo_size] = self.stack[-1]
        self.memo_size += 1

    def _op_put(self, index: int) -> None:
        if index < self.memo_size:
            raise ValueError("it overwrites an object that it has already made")
        self.memo[index], self.memo_size = self.stack[-1], index + 1

    def _op_get(self, index: int) -> None:
        try:
            self.stack.append(self.memo[index])
        except KeyError:
            raise UnknownReference("it refers to an object that it does not hold") from None

    def _op_empty_list(self) -> None:
        self.stack.append([])

    def _op_empty_dict(self) -> None:
        self.stack.append({})

    def _op_empty_set(self) -> None:
        self.stack.append(set())

    def _op_frozenset(self) -> None:
        self.stack.append(frozenset(self._since_mark()))

    def _op_tuple(self) -> None:
        self._push_tuple(tuple(self._since_mark()))

    def _op_tuple1(self) -> None:
        self._push_tuple((self.stack.pop(),))

    def _op_tuple2(self) -> None:
        self._push_tuple((self.stack.pop(-2), self.stack.pop()))

    def _op_tuple3(self) -> None:
        self._push_tuple((self.stack.pop(-3), self.stack.pop(-2), self.stack.pop()))

    def _op_append(self) -> None:
        self._add_items(list.extend, [self.stack.pop()])

    def _op_appends(self) -> None:
        self._add_items(list.extend, self._since_mark())

    def _op_additems(self) -> None:
        self._add_items(set.update, self._since_mark())

    def _op_setitem(self) -> None:
        self._set_items([self.stack.pop(-2), self.stack.pop()])

    def _op_setitems(self) -> None:
        self._set_items(self._since_mark())

    def _op_global(self, names: str) -> None:
        self.stack.append(_named(*names.split(" ")))

    def _op_stack_global(self) -> None:
        self.stack.append(_named(self.stack.pop(-2), self.stack.pop()))

    def _op_reduce(self) -> None:
        """The only callables on the stack are inert records and the constructors in `_PLAIN`."""
        arguments = self.stack.pop()
        self.stack[-1] = self.stack[-1](*arguments)

    def _op_newobj_ex(self) -> None:
        self.stack.pop()
        self._op_reduce()

    def _op_build(self) -> bool:
        """State that is given to a container, such as a state dict's `_metadata`, is dropped."""
        state = self.stack.pop()
        if type(target := self.stack[-1]) is not Stub:
            return False
        target.state = state
        return target.kind in self.pause_after

    def _op_binpersid(self) -> None:
        if self._storage is None:
            raise ValueError("it refers to a storage")
        self.stack[-1] = self._storage(self.stack[-1])

    _op_frame, _op_newobj = _op_proto, _op_reduce
    _op_binput = _op_long_binput = _op_put
    _op_binget = _op_long_binget = _op_get


def _step(name: str) -> Any:
    def refuse(*_: Any) -> None:
        raise ValueError(f"it has an instruction that torch does not write: {name}")

    if name in _CONSTANTS:
        return lambda unpickler: unpickler.stack.append(_CONSTANTS[name])
    return Unpickler._push if _LITERALS.fullmatch(name) else getattr(Unpickler, f"_op_{name.lower()}", refuse)


# For each byte: the width of its argument (negative if that varies), what it does, and how its argument is read.
_STEPS: list[tuple[int, Any, Any]] = [
    (opcode.arg.n if opcode.arg else 0, _step(opcode.name), opcode.arg) if opcode else (0, _step("unknown"), None)
    for opcode in map({ord(opcode.code): opcode for opcode in pickletools.opcodes}.get, range(256))
]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take most of the time while millions of small objects are made."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def unpickle(data: bytes, *, start: int = 0, storage: Callable[[Any], Any] | None = None) -> tuple[Any, int]:
    """The object at `start`, and where its pickle ends. `storage` resolves torch's references to storages."""
    unpickler = Unpickler(storage)
    with collector_paused():
        while not unpickler.is_done:
            if start >= len(data):
                raise ValueError("it is cut short")
            start = unpickler.run(data, start, len(data))
    return unpickler.stack.pop(), start
