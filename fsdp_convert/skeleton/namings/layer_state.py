"""State that a trainer keeps inside the model's layers, and that the model has no place for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch

from fsdp_convert.checkpoint.fates import Fate, Reason
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.namings.patterns import kind_of, one_of_each_kind
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.likeness import sample

# Each is one whole part of a name: a buffer, or a module that holds buffers.
_QUANTISER = (
    r"\w*fake_quant\w*|(input|weight|output|activation|act|softmax|\w+_bmm)_(quantizer|observer)"
    r"|(?<=_proj\.)\w*(quanti[sz]er|observer)\w*"
    r"|activation_post_process|(\w+_)?amax(_history\w*)?|fp8_(amax|scale)_\w+|fp8_meta"
    r"|(input|weight|output|act|activation|[qkv])_(global_)?(scale(_inv|_2)?|zero_point)"
)
_BIAS = r"expert_bias(_E)?|score_bias|e_score_correction_bias"
_BOOKKEEPING = r"tokens_per_expert_E|kv_cache"
_STATE = re.compile(rf"(?<=\.)((?P<quantiser>{_QUANTISER})|(?P<bias>{_BIAS})|{_BOOKKEEPING})(?![^.])")
_FOLDED = "pre_quant_scale"  # SmoothQuant and AWQ divide the weights by it, so they are wrong without it


def find_layer_state(tensors: dict[str, Lazy], claimed: Iterable[str], notes: Notes) -> dict[str, Fate]:
    """The keys to set aside. A word that the model or a --names row also has, in `claimed`, marks a real weight."""
    found = {key: match for key in tensors if (match := _STATE.search(key)) and not key.endswith(_FOLDED)}
    if not found:
        return {}
    taken = {_word(match) for name in claimed for match in _STATE.finditer(f".{name}")}
    found = {key: match for key, match in found.items() if _word(match) not in taken}
    owners = {key: key[: match.start() - 1] for key, match in found.items() if match["quantiser"]}
    quantised = _quantised_modules(tensors, owners)
    found = {key: match for key, match in found.items() if key not in owners or kind_of(owners[key]) not in quantised}
    if buffers := [key for key in found if key in owners]:
        notes.add(
            "note",
            "quantiser-state-skipped",
            f"left out the quantisers' state ({some(buffers, 2)}); the weights are not quantised",
        )
    if biases := [key for key, match in found.items() if match["bias"] and tensors[key].read().any()]:
        notes.add(
            "warning",
            "routing-bias-skipped",
            f"{some(biases, 2)}: training added this routing bias to the experts' scores, and the model class has no "
            "place for it. Without it some tokens go to other experts, so the output differs from the trained model",
        )
    return dict.fromkeys(found, Fate(Reason.LAYER_STATE))


def _word(match: re.Match[str]) -> str:
    """Trainers and models have different words for the routing bias, and a table maps one to the other."""
    return "bias" if match["bias"] else match[0]


def _quantised_modules(tensors: dict[str, Lazy], owners: dict[str, str]) -> Collection[str]:
    """The kinds of module whose weights are codes, which mean nothing without their scales."""
    modules, weights = set(owners.values()), defaultdict(list)
    for key in tensors.keys() - owners.keys():
        if (module := key.rpartition(".")[0]) in modules and not _STATE.search(key):
            weights[module].append(key)
    keys = sorted(key for keys in weights.values() for key in keys)
    coded = [key for key in keys if tensors[key].dtype not in FLOATS]
    coded += [key for key in one_of_each_kind(keys) if len(tensors[key].shape) > 1 and _holds_codes(tensors[key])]
    return {kind_of(key.rpartition(".")[0]) for key in coded}


def _holds_codes(tensor: Lazy) -> bool:
    """Whether a float tensor holds only integers or 8-bit floats, as a quantised weight does after a cast."""
    if tensor.dtype not in FLOATS:
        return True
    values = sample(tensor, limit=1024).float()
    roundings = (values.round(), values.to(torch.float8_e4m3fn).float(), values.to(torch.float8_e5m2).float())
    return bool(values.any()) and any(torch.equal(values, rounded) for rounded in roundings)
