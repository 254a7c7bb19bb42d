"""The names of tensors that are no weights. A name only suggests this, and `skeleton/skipping.py` decides."""

import re

# Buffers that follow from the config, and that older releases of a library, or other code, saved all the same.
COMPUTED_BUFFER = re.compile(
    r"(.*\.)?(?P<kind>inv_freq|masked_bias|position_ids|token_type_ids|causal_mask|freqs_cis|(cos|sin)_cached"
    r"|_float_tensor|(attn|attention)\.bias|(en|de)coder\.version)"
)
ROUTING_BIAS = re.compile(r".*\.(expert_bias(_E)?|score_bias|e_score_correction_bias)")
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
