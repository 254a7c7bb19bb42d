"""Patterns of tensor names, such as `layers.{n}.(moe|mlp).gate`, and the ways in which a stored name can match one."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from fsdp_convert.tensors.sampling import grouped, tensor_kind

MAX_LENGTH = 500
MAX_WILDCARDS = 5  # each one multiplies the ways in which a name can fail to match

_WILDCARD = re.compile(r"\{(?P<name>[A-Za-z_]\w*)(?P<spans>\.\.\.)?\}|\((?P<choices>[\w.]*(?:\|[\w.]*)+)\)", re.ASCII)
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_PARAMETER = re.compile(
    r"(?P<module>.+?)\.(?P<part>(?:base_layer\.)?(?:weight|bias)|lora_(?P<factor>[AaBb])(?:\.[^.]+)?(?:\.weight)?"
    r"|magnitude|lora_magnitude_vector(?:\.[^.]+){0,2})"
)


class Pattern:
    """`{x}` is any text without a dot, `{x...}` is any text, and `(a|b)` is either spelling."""

    def __init__(self, text: str) -> None:
        if not 0 < len(text) <= MAX_LENGTH:
            raise ValueError(f"a name must have from 1 to {MAX_LENGTH} characters")
        wildcards = list(_WILDCARD.finditer(text))
        if stray := re.search(r"[{}()|*\s]", _WILDCARD.sub("", text)):
            raise ValueError(f"{text!r} has a stray {stray[0]!r}. Write a part that repeats as {{n}}, with any letter")
        if len(wildcards) > MAX_WILDCARDS or "}{" in text or text.count("...}") > 1:
            raise ValueError(f"{text!r} may have {MAX_WILDCARDS} placeholders: none adjacent, and one with dots")
        self.text, self.is_literal = text, not wildcards
        self.has_choices = any(wildcard["choices"] for wildcard in wildcards)
        self.placeholders = {wildcard["name"] for wildcard in wildcards if wildcard["name"]}

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        pieces, seen, at = [], set(), 0
        for wildcard in _WILDCARD.finditer(self.text):
            pieces.append(re.escape(self.text[at : wildcard.start()]))
            if (name := wildcard["name"]) is None:
                pieces.append(f"(?:{'|'.join(map(re.escape, wildcard['choices'].split('|')))})")
            else:
                pieces.append(
                    f"(?P={name})" if name in seen else f"(?P<{name}>{'.' if wildcard['spans'] else '[^.]'}+?)"
                )
            seen.add(name)
            at = wildcard.end()
        return re.compile("".join(pieces) + re.escape(self.text[at:]))

    def match(self, name: str) -> dict[str, str] | None:
        """The text that each placeholder stands for, if the whole name fits."""
        if self.is_literal:
            return {} if name == self.text else None
        return found.groupdict() if (found := self._regex.fullmatch(name)) else None

    def fill(self, values: dict[str, str]) -> str:
        """A placeholder that has no value stays as it is."""
        return _WILDCARD.sub(lambda wildcard: values.get(wildcard["name"], wildcard[0]), self.text)


class Reading(NamedTuple):
    """One way to look a stored name up: as it is, as its module's weight, or as its module."""

    name: str
    ending: str = ""  # what the row's result must end in, and then loses
    part: str = ""  # what is appended to the result, such as `.bias` or `.lora_A.weight`


def readings(key: str) -> list[Reading]:
    """A row for a module covers its weight and bias. A row for a module or its weight covers its LoRA tensors too."""
    if not (found := _PARAMETER.fullmatch(key)):
        return [Reading(key)]
    module, part, factor = found.group("module", "part", "factor")
    if factor:
        part = f"lora_{factor.upper()}{part[len('lora_a') :]}"
    elif part == "magnitude":
        part = "lora_magnitude_vector"
    ending = ".bias" if part.endswith("bias") else ".weight"
    through_tensor = [Reading(module + ending, ending, f".{part}")] if module + ending != key else []
    return [Reading(key), *through_tensor, Reading(module, "", f".{part}")]


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def layer_of(name: str) -> str:
    """A name up to its first number, such as `model.layers.3`. Empty if it has none."""
    return name[: found.end()] if (found := _NUMBER.search(name)) else ""


def one_of_each_kind(names: Iterable[str]) -> list[str]:
    return [same[0] for same in grouped(names, tensor_kind).values()]


def prefixes_of(name: str) -> list[str]:
    """From the shortest: `a.b.c` gives the empty prefix, `a.` and `a.b.`."""
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]
