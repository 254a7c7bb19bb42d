"""Finding the model among a checkpoint's tensors, whatever its trainer wrapped it in."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from fsdp_convert.checkpoint.adapters import is_peft_key, peft_root, plain_name
from fsdp_convert.checkpoint.file_names import is_secondary
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import some

_PRIMARY = re.compile(r"(?<![a-z])(policy|actor|student)(?![a-z])")


def model_prefixes(
    keys: Iterable[str], sections: Collection[str], known: Collection[str], roots: Collection[str] = ()
) -> list[str]:
    """The prefixes under which a whole set of the `known` names lies, one for each model.

    `roots` are those of PEFT's wrappers, under which every key is the model's or its adapter's.
    """
    votes: Counter[str] = Counter()
    by_length = sorted(sections, key=len, reverse=True)
    for key in keys:
        if roots and (root := peft_root(key)) and root in roots:
            votes[root] += 1
            continue
        at = len(next((section for section in by_length if key.startswith(section)), ""))
        while True:
            if key[at:] in known:
                votes[key[:at]] += 1
            if not (at := key.find(".", at) + 1):
                break
    most = max(votes.values(), default=0)
    found: list[str] = []
    for prefix in sorted(votes, key=lambda prefix: (-votes[prefix], len(prefix))):
        # A base without a head names its tensors without the head's prefix, so one model can match at two depths.
        if 2 * votes[prefix] >= most and not any(_nested(prefix, other, known) for other in found):
            found.append(prefix)
    return found


def _nested(first: str, second: str, known: Collection[str]) -> bool:
    short, long = sorted((first, second), key=len)
    return long.startswith(short) and any(name.startswith(long[len(short) :]) for name in known)


def peft_roots(keys: Collection[str], known: Collection[str]) -> set[str]:
    """The prefixes of the models that a `PeftModel` wraps.

    An ordinary wrapper can call its model `base_model` too. It then has that model's head beside `base_model.model`,
    or it has none of PEFT's own tensors.
    """
    roots = set()
    for root in set(filter(None, map(peft_root, keys))):
        outer = root.removesuffix("model.")
        near = [key for key in keys if key.startswith(outer)]
        has_head = any(not key.startswith(root) and plain_name(key[len(outer) :]) in known for key in near)
        is_plain = any(key[len(outer) :] in known for key in near) and not any(map(is_peft_key, near))
        if not (has_head or is_plain):
            roots.add(root)
    return roots


def wraps_more(root: str, names: Iterable[str], known: Collection[str], backbone: str) -> bool:
    """Whether PEFT wraps a module that holds the model. One that holds it as `backbone` is a class with a head."""
    inner = [name[len(root) :] for name in names if name.startswith(root)]
    if any(name in known for name in inner):
        return False
    holders = (prefix for prefix in model_prefixes(inner, (), known) if prefix != backbone)
    return any(2 * sum(name.removeprefix(prefix) in known for name in inner) > len(inner) for prefix in holders)


def choose_prefix(prefixes: list[str], select: str | None) -> str:
    labels = some(model_label(prefix, prefixes) for prefix in prefixes)
    if select is not None:
        chosen = [prefix for prefix in prefixes if model_label(prefix, prefixes) == select]
        chosen = chosen or [prefix for prefix in prefixes if f".{select.strip('.')}." in f".{prefix}"]
        if len(chosen) != 1:
            raise ModelError(f"--select {select} does not name one model of this checkpoint. It holds: {labels}.")
        return chosen[0]
    main = [prefix for prefix in prefixes if not is_secondary(prefix)] or prefixes
    for preferred in (_PRIMARY.search, lambda prefix: model_label(prefix, prefixes) in ("model", "state_dict")):
        if len(main) > 1:
            main = [prefix for prefix in main if preferred(prefix)] or main
    if len(main) > 1:
        raise ModelError(
            f"The checkpoint holds several models, and none is clearly the main one: {labels}. Pass --select."
        )
    return main[0]


def model_label(prefix: str, prefixes: list[str]) -> str:
    """The first part of a prefix that tells it from all the others."""
    parts = prefix.split(".")
    for depth, part in enumerate(parts):
        if not any(other != prefix and other.split(".")[: depth + 1] == parts[: depth + 1] for other in prefixes):
            return part or "model"
    return "model"
