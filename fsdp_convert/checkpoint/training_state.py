"""Telling a trainer's own state from weights, by how a saved state dict is nested."""

import re

from fsdp_convert.checkpoint.skip_reasons import SkipReason
from fsdp_convert.formats.contents import Contents, KeyPath
from fsdp_convert.formats.damage import unsupported
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Unreadable

# Buffers that follow from the config, and that older releases of a library, or other code, saved all the same.
COMPUTED_BUFFER = re.compile(
    r"(.*\.)?(?P<kind>inv_freq|masked_bias|position_ids|token_type_ids|causal_mask|freqs_cis|(cos|sin)_cached"
    r"|_float_tensor|(attn|attention)\.bias|(en|de)coder\.version)"
)
ROUTING_BIAS = re.compile(r".*\.(expert_bias(_E)?|score_bias|e_score_correction_bias)")
# torchtitan keeps its moving averages as the state of an optimizer that never steps.
AVERAGE_SLOT = re.compile(r"(?P<root>(?:.*\.)?ema\.)state\.(?P<name>.+)\.ema_params\.(?P<decay>\w+)")
BOOKKEEPING = re.compile(r"(.*\.)?(tokens_per_expert(_E)?|kv_cache(\..*)?|n_averaged|_extra_state)")

# The codes of a packed weight, and state without which a module's weights are wrong. SmoothQuant and AWQ divide the
# weights by `pre_quant_scale`.
_PACKED = (
    r"qweight|weight_packed|W_q|\w*proj_blocks|weight\.(absmax|quant_map|nested_\w+|quant_state)|SCB|qzeros|g_idx"
    r"|qscale_weight|\w*(weight|proj)_(shape|g_idx|format)|(\w+\.)?_?pre_quant_scale"
)
# What watches or imitates quantisation while the weights stay in full precision.
_OBSERVER = (
    r"\w*fake_quant\w*|(input|weight|output|activation|act|softmax|\w+_bmm)_(quantizer|observer)"
    r"|(?<=_proj\.)\w*(quanti[sz]er|observer)\w*"
    r"|activation_post_process|(\w+_)?amax(_history\w*)?|fp8_(amax|scale)_\w+|fp8_meta"
)
# Scales and zero points. A learnt parameter can have any of these names too.
_SCALE = r"(global_)?(scale(s|_inv|_2|_ub)?|zero_point)"
_WEIGHT_SCALE = rf"\w*(weight|proj)_{_SCALE}|scales"
_ACTIVATION_SCALE = rf"((\w+_)?(input|output|activation)|act|[qkv]|kv|prob)_{_SCALE}|(\w+_)?qscale_act"
QUANTIZER_STATE = re.compile(
    rf"(?P<module>.+?)\.((?P<packed>{_PACKED})|(?P<observer>{_OBSERVER})|(?P<activation>{_ACTIVATION_SCALE})"
    rf"|{_WEIGHT_SCALE})(\..+)?"
)

_SUFFIX = r"(_\d+|_states?|_state_dict)?"
_OPTIMIZER = re.compile(rf"optim(izers?)?{_SUFFIX}")
# Megatron's `torch_dist` records no nesting, and numbers its optimizers if it has several.
_UNNESTED_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.(state|distributed)\..+")
_TRAINING_STATE = re.compile(
    rf"((lr_)?schedulers?|grad_?scaler|(\w+_)?rng|random|(\w+_)?data_?loaders?){_SUFFIX}|dataset_state|train_state"
    r"|loops|callbacks|averaging_state|(train|eval)_metrics|timestamp"
    r"|_sampler_iter_state|_index_sampler_state|_snapshot|_shared_seed|fetcher_state"  # torchdata's loader
)
# A module can have any of these names, so each counts only with what state of that name holds.
_MAYBE_OPTIMIZER = re.compile(r"(\w+_)?(opt|optim|optimizers?)(_\w+)?")
_COUNTER = re.compile(r"(global_)?step|epoch|iteration|loss")
_SCALER = re.compile(rf"scaler{_SUFFIX}")


def is_quantizer_state(name: str) -> bool:
    return bool(QUANTIZER_STATE.fullmatch(name))


def is_activation_scale(name: str) -> bool:
    """Whether a tensor scales activations or the key-value cache, and so has no part in a weight's value."""
    return bool((match := QUANTIZER_STATE.fullmatch(name)) and match["activation"])


def is_unsaved_buffer(name: str) -> bool:
    """Whether a model that has such a tensor can do without it in its files."""
    return bool(COMPUTED_BUFFER.fullmatch(name) or BOOKKEEPING.fullmatch(name))


def may_be_state(name: str) -> bool:
    """Whether a tensor that the model has no place for may be left out, if its values allow that."""
    return is_unsaved_buffer(name) or is_quantizer_state(name) or bool(ROUTING_BIAS.fullmatch(name))


def optimizer_roots(contents: Contents) -> set[str]:
    """The prefixes under which an optimizer's `state` and `param_groups` lie."""
    keys = (key for key in [*contents.values, *contents.tensors] if "param_groups" in key)
    roots = {match[1] for key in keys if (match := re.match(r"((?:.*?\.)??)param_groups(\.|$)", key))}
    return roots - {match["root"] for match in map(AVERAGE_SLOT.fullmatch, contents.tensors) if match}


def _state_dicts(contents: Contents) -> set[KeyPath]:
    """The dicts whose keys are a module's names for its tensors. Nothing in one of these is training state."""
    paths = [contents.path(key) for key in contents.tensors]
    dotted = {path[:-1] for path in paths if "." in str(path[-1]) or path[-1] in ("weight", "bias")}
    return dotted or {path[:-1] for path in paths if not _COUNTER.fullmatch(str(path[-1]))}


def _role(key: str, contents: Contents, state_dicts: set[KeyPath]) -> SkipReason | None:
    if _UNNESTED_OPTIMIZER.fullmatch(key):
        return SkipReason.OPTIMIZER
    path = [str(step) for step in contents.path(key)]
    outer = (path[:-1] if contents.path(key)[:-1] in state_dicts else path)[:2]
    if outer[:1] == ["model"]:
        return None
    for depth, name in enumerate(outer):
        inner = ".".join(path[depth + 1 :])
        if _OPTIMIZER.fullmatch(name) or (_MAYBE_OPTIMIZER.fullmatch(name) and re.match(r"(\w+\.)?state\.", inner)):
            return SkipReason.OPTIMIZER
        is_scaler = _SCALER.fullmatch(name) and ".".join([*path[: depth + 1], "growth_factor"]) in contents.values
        if _TRAINING_STATE.fullmatch(name) or is_scaler or (_COUNTER.fullmatch(name) and not inner):
            return SkipReason.TRAINER_MATRIX if _is_matrix(contents.tensors.get(key)) else SkipReason.TRAINING_STATE
    return None


def _is_matrix(tensor: Lazy | None) -> bool:
    """Schedulers, samplers and random generators keep no such tensor, so it may be a weight."""
    return tensor is not None and tensor.element.is_floating_point and len(tensor.shape) > 1


def state_roles(contents: Contents) -> dict[str, SkipReason]:
    """The keys that cannot be weights, each with what it is."""
    roots = tuple(f"{root}{part}." for root in optimizer_roots(contents) for part in ("state", "param_groups"))
    state_dicts = _state_dicts(contents)
    roles = {
        key: SkipReason.OPTIMIZER if key.startswith(roots) else _role(key, contents, state_dicts)
        for key in [*contents.tensors, *contents.foreign]
    }
    return {key: role for key, role in roles.items() if role}


def holds_weights(contents: Contents) -> bool:
    """Whether any tensor can be a weight. Samplers and random generators keep only integers."""
    roles = state_roles(contents)
    floats = (key for key, tensor in contents.tensors.items() if tensor.element.is_floating_point and tensor.shape)
    unread = [key for key, tensor in contents.tensors.items() if isinstance(tensor, Unreadable)]
    unread += [key for key in contents.foreign if key.endswith(".weight")]
    return any(key not in roles for key in [*floats, *unread])


def check_objects(contents: Contents, weights: list[str], roles: dict[str, SkipReason], notes: Notes) -> None:
    """Objects that could not be read are harmless beside a model, but not within one."""
    nests = {contents.path(key)[:-1] for key in weights}
    for key, kind in contents.foreign.items():
        path = contents.path(key)
        if not weights or ("." in str(path[-1]) and path[:-1] in nests and not key.endswith("._extra_state")):
            raise unsupported(contents.place, key, kind)
        if key not in roles:
            notes.add("note", "object-unread", f"{key} is an object of {kind}, not a tensor, and was left unread")
