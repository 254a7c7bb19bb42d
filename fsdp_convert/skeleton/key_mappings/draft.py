"""A first draft of a `--names` file, for a checkpoint that has the model's shapes under other names."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

import torch

from fsdp_convert.skeleton.key_mappings.patterns import numbers_in, prefixes_of
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import cosine, grouped, sample, tensor_kind
from fsdp_convert.tensors.views import narrow, transpose

MAX_KINDS = 200  # every pair of one shape is compared
_CLOSE = 0.6  # a fine-tune's cosine with its base is usually above 0.8
_LEAD = 2  # how many times further from a cosine of 1 every other pairing must be
_RESOLUTION = 1e-4  # of a cosine, given weights that were rounded to 16 bits
_SAMPLE_NUMEL = 4096


class _Kind(NamedTuple):
    """Tensors whose names differ only in their numbers."""

    pattern: str
    first: str
    shape: Shape
    numbers: frozenset[tuple[int, ...]]


class _Pair(NamedTuple):
    closeness: float  # the cosine with the base's tensor if that is high, or else zero
    match: float  # how alike the shapes and the names are
    stored: _Kind
    wanted: _Kind
    is_transposed: bool


def suggest_names(tensors: dict[str, Lazy], shapes: Mapping[str, Shape], base: Mapping[str, Lazy]) -> str | None:
    """The refusal for tensors that have the model's shapes under other names, or None. `base` is named as `shapes`."""
    known = _already_named(tensors, shapes)
    loaded = set(known.values())
    stored = _kinds({key: tensor.shape for key, tensor in tensors.items() if key not in known})
    wanted = _kinds({name: shape for name, shape in shapes.items() if name not in loaded})
    if len(stored) > MAX_KINDS or len(wanted) > MAX_KINDS:
        return None
    possible = list(_possible_pairs(stored, wanted, tensors, base))
    pairs = _best_pairs(possible)
    matrices = [sum(len(kind.shape) > 1 for kind in kinds) for kinds in (stored, wanted, [p.stored for p in pairs])]
    if not pairs or 2 * matrices[2] < min(matrices[:2]):
        return None
    prefix = _shared_prefix([pair.stored.pattern for pair in pairs] + [key.removesuffix(known[key]) for key in known])
    by_stored, matched = {pair.stored: pair for pair in pairs}, {pair.wanted for pair in pairs}
    lines = [_line(kind, by_stored.get(kind), possible, prefix) for kind in stored]
    lines += [f"  # no tensor found for {kind.pattern} {list(kind.shape)}" for kind in wanted if kind not in matched]
    examples = ", ".join(kind.first for kind in stored[:2])
    is_unlike = bool(base) and not any(pair.closeness for pair in pairs)
    unlike = " None is close to the base's values, so training began from scratch or from another model." * is_unlike
    advice = " Check --base first." * (matrices[2] < min(matrices[:2]) or is_unlike)
    return (
        f"The checkpoint's tensors have the model's shapes under other names ({examples}), as a trainer with its own "
        f"model code writes them.{unlike}{advice} "
        "Pass --names FILE to say which is which, or --raw to consolidate them under "
        "their own names. Here is a first draft of that file. A row is blank where the base's values do not show its "
        "name. Fill those in from the trainer's model code: shapes cannot tell q from o, or show that a trainer orders "
        "rows otherwise (`steps: [deinterleave_rope]`).\n\nnames:\n"
    ) + "\n".join(lines)


def _already_named(keys: Collection[str], shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The keys that have the model's names under one prefix, with those names. A few are taken for chance."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        for prefix in prefixes_of(key):
            if (name := key.removeprefix(prefix)) in shapes:
                by_prefix[prefix][key] = name
    most = max(by_prefix.values(), key=len, default={})
    return most if 4 * len(most) > min(len(keys), len(shapes)) else {}


def _kinds(shapes: Mapping[str, Shape]) -> list[_Kind]:
    return [
        _Kind(_with_placeholders(kind), names[0], shapes[names[0]], frozenset(map(numbers_in, names)))
        for kind, names in grouped(sorted(shapes, key=numbers_in), tensor_kind).items()
    ]


def _with_placeholders(kind: str) -> str:
    for letter in "neijk":
        kind = kind.replace("*", f"{{{letter}}}", 1)
    return kind


def _possible_pairs(
    stored: list[_Kind], wanted: list[_Kind], tensors: dict[str, Lazy], base: Mapping[str, Lazy]
) -> Iterator[_Pair]:
    samples: dict[tuple[Lazy, bool, int], torch.Tensor] = {}

    def values(tensor: Lazy, is_transposed: bool, rows: int) -> torch.Tensor:
        if (key := (tensor, is_transposed, rows)) not in samples:
            view = transpose(tensor) if is_transposed else tensor
            samples[key] = sample(narrow(view, 0, 0, rows), limit=_SAMPLE_NUMEL)
        return samples[key]

    for own in stored:
        for theirs in (kind for kind in wanted if kind.numbers == own.numbers and 0 not in (*kind.shape, *own.shape)):
            for is_transposed, penalty in _orientations(own, theirs):
                closeness = 0.0
                if own.shape and (original := base.get(theirs.first)) and original.shape == theirs.shape:
                    rows = min(theirs.shape[0], own.shape[is_transposed])
                    both = values(tensors[own.first], is_transposed, rows), values(original, False, rows)
                    closeness = cosine(*both) or 0.0
                match = SequenceMatcher(None, own.pattern, theirs.pattern).ratio() - penalty
                yield _Pair(closeness if closeness > _CLOSE else 0.0, match, own, theirs, is_transposed)


def _orientations(own: _Kind, theirs: _Kind) -> Iterator[tuple[bool, int]]:
    """Whether to transpose, and how far-fetched that is, for each way in which the shapes can agree."""
    if own.shape == theirs.shape:
        yield False, 0
    if len(own.shape) == 2 and own.shape[::-1] == theirs.shape:
        yield True, 1
    is_embedding = len(own.shape) == 2 and own.numbers == {()} and own.shape[1:] == theirs.shape[1:]
    if is_embedding and theirs.shape[0] < own.shape[0] < 2 * theirs.shape[0]:  # a padded vocabulary
        yield False, 1


def _best_pairs(possible: list[_Pair]) -> list[_Pair]:
    pairs, stored, wanted = [], set(), set()
    for pair in sorted(possible, key=lambda pair: (round(pair.closeness, 3), pair.match), reverse=True):
        if pair.stored not in stored and pair.wanted not in wanted:
            pairs.append(pair)
            stored.add(pair.stored)
            wanted.add(pair.wanted)
    return pairs


def _shared_prefix(names: list[str]) -> str:
    """The wrappers' part of the names, which a table leaves out."""
    candidates = prefixes_of(names[0].partition("{")[0])
    return max((prefix for prefix in candidates if all(name.startswith(prefix) for name in names)), key=len)


def _is_shown(pair: _Pair, possible: list[_Pair]) -> bool:
    """Whether the values single this pair out. Norms, for one, can all be close to each other."""
    rivals = (other for other in possible if other.stored is pair.stored or other.wanted is pair.wanted)
    best_rival = max((other.closeness for other in rivals if other is not pair), default=0.0)
    return 1 - best_rival > _LEAD * (1 - pair.closeness) + _RESOLUTION


def _line(kind: _Kind, pair: _Pair | None, possible: list[_Pair], prefix: str) -> str:
    source = json.dumps(kind.pattern.removeprefix(prefix))
    if pair is None:
        return f"  # {source}: no tensor of the model has the shape {list(kind.shape)}"
    target = json.dumps(pair.wanted.pattern)
    value = f"{{to: {target}, steps: [transpose]}}" if pair.is_transposed else target
    if _is_shown(pair, possible):
        return f"  {source}: {value}  # cosine {pair.closeness:.2f} with the base"
    return f"  {source}:  # perhaps {value}"
