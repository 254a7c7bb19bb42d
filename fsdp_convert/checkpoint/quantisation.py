"""Quantised weights: where a repo declares them, what their tensors are called, and which can be dequantised."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch

from fsdp_convert.checkpoint.training_state import is_activation_scale, is_quantizer_state
from fsdp_convert.formats.damage import read_json
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy, main_dtype
from fsdp_convert.tensors.quantised import Dequantised, Fp4, block_counts
from fsdp_convert.tensors.views import reshape, transpose

Json = dict[str, Any]

# The files in which some tools declare their scheme instead of in config.json, with the scheme that each implies.
DECLARING_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_DECLARING_KEYS = {"quantization_config": "an unnamed scheme", "compression_config": "compressed-tensors"}
_READABLE = re.compile(r"(mx|fbgemm_)?fp8|mxfp4|compressed-tensors|modelopt( fp8\w*)?")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MXFP4_BLOCK = 32

_PACKED = re.compile(r"(?P<module>.*\.)(qweight|weight_packed|W_q)|(?P<weight>.*proj)_blocks")


@dataclass(frozen=True)
class Weights:
    """A base's tensors, as a plain model would store them."""

    tensors: dict[str, Lazy] = field(default_factory=dict)  # none at all, if any cannot be dequantised
    scheme: str | None = None  # how they are quantised
    obstacle: str | None = None  # why they cannot be dequantised
    unquantised: dict[str, Lazy] = field(default_factory=dict)  # those that a quantised base stores as they are


def unquantised(config: Json) -> Json:
    """A config without its declarations of quantisation, which sub-configs can hold too."""
    kept = {key: value for key, value in config.items() if key not in _DECLARING_KEYS}
    return {key: unquantised(value) if isinstance(value, dict) else value for key, value in kept.items()}


def packed_weight(name: str) -> str | None:
    """The plain name of the weight that this tensor holds, if it is named as packed codes are."""
    match = _PACKED.fullmatch(name)
    return match and (match["weight"] or f"{match['module']}weight")


def dequantise(stored: dict[str, Lazy], config: Json, folder: Place) -> Weights:
    """Give each FP8 or MXFP4 weight the value that transformers gives it when it loads the base dequantised."""
    declared = list(_declarations(config, folder))
    codes = {name: tensor for name, tensor in stored.items() if _is_codes(name, stored)}
    if not declared and not codes:
        return Weights(stored)
    plain = {name: t for name, t in stored.items() if name not in codes and not is_quantizer_state(name)}
    if not declared:
        obstacle = f"{next(iter(codes))} holds 8-bit or packed codes, and no config declares how to scale them"
        return Weights({}, "an undeclared scheme", obstacle, plain)
    for scheme, settings in declared:
        if not _READABLE.fullmatch(scheme) or any(_values(settings, "transform_config")):
            return Weights({}, scheme, f"it uses {scheme}, and only plain FP8 and MXFP4 can be dequantised", plain)
    scheme, names, weights = declared[0][0], sorted(stored), {}
    keys = ("weight_block_size", "block_structure")
    blocks = [block for _, settings in declared for key in keys for block in _values(settings, key) if _is_block(block)]
    dtype = main_dtype(tensor for tensor in plain.values() if tensor.dtype in FLOATS) or torch.bfloat16
    for name in codes:
        try:
            weights[packed_weight(name) or name], scale = _weight(name, stored, names, blocks, scheme, dtype)
        except ValueError as error:
            return Weights({}, scheme, f"{name} {error}", plain)
        plain.pop(scale, None)
    return Weights(plain | weights, scheme, None, plain)


def _values(document: Json, key: str) -> Iterator[Any]:
    """What this key holds, at any depth."""
    for name, value in document.items():
        if name == key:
            yield value
        elif isinstance(value, dict):
            yield from _values(value, key)


def _declarations(config: Json, folder: Place) -> Iterator[tuple[str, Json]]:
    """Each scheme that is declared, with its settings."""
    found = [(scheme, value) for key, scheme in _DECLARING_KEYS.items() for value in _values(config, key)]
    found += [(scheme, read_json(folder / name)) for name, scheme in DECLARING_FILES.items() if name in folder.files()]
    for implied, settings in found:
        if settings and isinstance(settings, dict):
            algorithm = next(_values(settings, "quant_algo"), None)
            scheme = f"modelopt {algorithm}" if algorithm else str(settings.get("quant_method") or implied)
            yield scheme.lower(), settings


def _is_block(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(size, int) and size > 0 for size in value)


def _is_codes(name: str, stored: dict[str, Lazy]) -> bool:
    tensor = stored[name]
    if tensor.dtype in FLOATS:
        return f"{name}_scale_inv" in stored or f"{name}.absmax" in stored
    if tensor.dtype in _FP8:
        return bool(packed_weight(name)) or not is_quantizer_state(name)
    return bool(packed_weight(name)) or (name.endswith(("weight", "proj")) and len(tensor.shape) > 1)


def _weight(
    name: str, stored: dict[str, Lazy], names: list[str], blocks: list[list[int]], scheme: str, dtype: torch.dtype
) -> tuple[Lazy, str]:
    """The dequantised weight, and the name of its scales. `names` are those of `stored`, sorted."""
    codes, plain = stored[name], packed_weight(name) or name
    owner = plain.removesuffix("weight") if plain.endswith(".weight") else f"{plain}_"
    following = (names[index] for index in range(bisect_left(names, owner), len(names)))
    beside = [
        other
        for other in takewhile(lambda other: other.startswith(owner), following)
        if other not in (name, f"{owner}bias") and not is_activation_scale(other)
    ]
    spellings = (f"{plain}_scale_inv", f"{plain}_scale", f"{plain}_scales", f"{owner}scale", f"{owner}qscale_weight")
    if not beside:
        raise ValueError("has no scales")
    if unknown := [other for other in beside if other not in spellings] or beside[1:]:
        raise ValueError(f"comes with {unknown[0]}, which plain FP8 and MXFP4 do not have")
    scales = stored[beside[0]]
    if scheme == "mxfp4" and codes.dtype == scales.dtype == torch.uint8 and len(codes.shape) == 4:
        if codes.shape != (*scales.shape, _MXFP4_BLOCK // 2):
            raise ValueError(f"{list(codes.shape)} does not fit its {list(scales.shape)} scales")
        values = Fp4(reshape(codes, (*codes.shape[:2], codes.shape[2] * codes.shape[3])))
        return transpose(Dequantised(values, scales, (1, 1, _MXFP4_BLOCK), dtype)), beside[0]
    if scheme == "fp8" and codes.dtype == torch.int8:  # DeepSeek-V4 keeps its experts in FP4 beside FP8 layers
        codes = Fp4(codes)
    elif codes.dtype not in _FP8 and not (scheme == "fp8" and codes.dtype in FLOATS):
        raise ValueError("holds codes that are neither FP8 nor MXFP4")
    # Other tools do not agree on which dimension of fused experts a row of scales belongs to.
    is_ambiguous = len(codes.shape) > 2 and scheme not in ("fp8", "mxfp8") and any(n > 1 for n in scales.shape[1:])
    if is_ambiguous or (block := _block(codes.shape, scales.shape, blocks)) is None:
        raise ValueError(f"{list(codes.shape)} does not fit its {list(scales.shape)} scales")
    return Dequantised(codes, reshape(scales, block_counts(codes.shape, block)), block, dtype), beside[0]


def _block(shape: Shape, counts: Shape, declared: list[list[int]]) -> Shape | None:
    """The block that one scale covers. Only a declared block can be partial at the edges."""
    if counts in ((), (1,), shape[:1]):
        counts = (*counts, *(1 for _ in shape[len(counts) :]))
    if len(counts) != len(shape) or 0 in (*counts, *shape):
        return None
    for block in ((*(1 for _ in shape[2:]), *sizes) for sizes in declared):
        if len(block) == len(shape) and block_counts(shape, block) == counts:
            return block
    if any(size % count for size, count in zip(shape, counts)):
        return None
    return tuple(size // count for size, count in zip(shape, counts))
