"""Quantised weights: where a repo declares them, what their tensors are called, and which can be dequantised."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import torch

from fsdp_convert.checkpoint.training_state import is_activation_scale, is_quantizer_state
from fsdp_convert.formats.contents import integers
from fsdp_convert.formats.damage import read_json
from fsdp_convert.messages import cause
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name, raw_bytes
from fsdp_convert.tensors.lazy import Lazy, main_dtype
from fsdp_convert.tensors.quantised import Bytes, Dequantised, Fp4, Fp8, Nf4, QuantMap, SmallFloat, block_counts
from fsdp_convert.tensors.views import reshape, transpose

Json = dict[str, Any]

# The files in which some tools declare their scheme instead of in config.json, with the scheme that each implies.
DECLARING_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_DECLARING_KEYS = {"quantization_config": "an unnamed scheme", "compression_config": "compressed-tensors"}
_READABLE = re.compile(r"(mx|fbgemm_)?fp8|mxfp4|bitsandbytes|compressed-tensors|modelopt( fp8\w*)?")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MXFP4_BLOCK = 32
_MAX_STATE_BYTES = 1 << 12  # of the JSON that bitsandbytes keeps beside each weight

_PACKED = re.compile(r"(?P<module>.*\.)(qweight|weight_packed|W_q)|(?P<weight>.*proj)_blocks")


class Quantised(NamedTuple):
    """One weight that is stored quantised."""

    weight: Lazy  # as a plain model would store it
    decoded: Dequantised  # as its codes are laid out
    parts: tuple[str, ...]  # the names of its stored tensors: the codes, the scales, and any others
    is_transposed: bool = False

    def laid_out(self, weight: Lazy) -> Lazy:
        """Other values for this weight, in the layout of its codes."""
        return transpose(weight) if self.is_transposed else weight


@dataclass(frozen=True)
class Weights:
    """A saved model's tensors, as a plain model would store them."""

    tensors: dict[str, Lazy] = field(default_factory=dict)  # none at all, if any cannot be dequantised
    scheme: str | None = None  # how they are quantised
    obstacle: str | None = None  # why they cannot be dequantised
    unquantised: dict[str, Lazy] = field(default_factory=dict)  # those that a quantised model stores as they are
    quantised: dict[str, Quantised] = field(default_factory=dict)  # the others
    stored: dict[str, Lazy] = field(default_factory=dict)  # all that the files of a quantised model hold


def unquantised(config: Json) -> Json:
    """A config without its declarations of quantisation, which sub-configs can hold too."""
    kept = {key: value for key, value in config.items() if key not in _DECLARING_KEYS}
    return {key: unquantised(value) if isinstance(value, dict) else value for key, value in kept.items()}


def declared_in(config: Json) -> Json:
    """What `unquantised` takes from a config, nested as it is there."""
    nested = {key: found for key, value in config.items() if isinstance(value, dict) and (found := declared_in(value))}
    return nested | {key: config[key] for key in _DECLARING_KEYS if key in config}


def packed_weight(name: str) -> str | None:
    """The plain name of the weight that this tensor holds, if it is named as packed codes are."""
    match = _PACKED.fullmatch(name)
    return match and (match["weight"] or f"{match['module']}weight")


def dequantise(stored: dict[str, Lazy], config: Json, folder: Place) -> Weights:
    """Give each quantised weight the value that transformers gives it when it loads the model dequantised."""
    declared = list(_declarations(config, folder))
    codes = [name for name in stored if _is_codes(name, stored)]
    if not declared and not codes:
        return Weights(stored)
    plain = {name: t for name, t in stored.items() if not _is_codes(name, stored) and not is_quantizer_state(name)}
    if not declared:
        obstacle = f"{codes[0]} holds 8-bit or packed codes, and no config declares how to scale them"
        return Weights({}, "an undeclared scheme", obstacle, plain)
    for scheme, settings in declared:
        if not _READABLE.fullmatch(scheme) or any(_values(settings, "transform_config")):
            obstacle = f"it uses {scheme}, and only plain FP8, MXFP4 and bitsandbytes' 4 bits can be dequantised"
            return Weights({}, scheme, obstacle, plain)
    scheme, dtype = declared[0][0], main_dtype(tensor for tensor in plain.values() if tensor.dtype in FLOATS)
    reader = _Reader(stored, scheme, dict(declared), dtype or torch.bfloat16)
    try:
        found = parallel_map(reader.read, codes, waits=scheme == "bitsandbytes" and folder.local is None)
    except ValueError as error:
        return Weights({}, scheme, str(error), plain)
    quantised = {packed_weight(name) or name: each for name, each in zip(codes, found)}
    parts = {part for each in found for part in each.parts}
    plain = {name: tensor for name, tensor in plain.items() if name not in parts}
    return Weights(
        plain | {name: each.weight for name, each in quantised.items()}, scheme, None, plain, quantised, stored
    )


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
        return f"{name}_scale_inv" in stored or f"{name}.absmax" in stored or f"{name}.quant_map" in stored
    if tensor.dtype in _FP8:
        return bool(packed_weight(name)) or not is_quantizer_state(name)
    return bool(packed_weight(name)) or (name.endswith(("weight", "proj")) and len(tensor.shape) > 1)


class _Reader:
    """Finds the form and the other tensors of each weight's codes."""

    def __init__(self, stored: dict[str, Lazy], scheme: str, settings: Json, dtype: torch.dtype) -> None:
        self.stored, self.names, self.scheme, self.dtype = stored, sorted(stored), scheme, dtype
        sizes = (block for key in ("weight_block_size", "block_structure") for block in _values(settings, key))
        self.blocks = list(filter(_is_block, sizes))
        self.wants_powers_of_two = "ue8m0" in _values(settings, "scale_fmt")

    def read(self, name: str) -> Quantised:
        """Raises `ValueError` if the weight cannot be dequantised."""
        try:
            return self._bitsandbytes(name) if self.scheme == "bitsandbytes" else self._small_floats(name)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from error

    def _beside(self, name: str, prefix: str) -> list[str]:
        following = (self.names[index] for index in range(bisect_left(self.names, prefix), len(self.names)))
        return [
            other
            for other in takewhile(lambda other: other.startswith(prefix), following)
            if other not in (name, f"{prefix}bias") and not is_activation_scale(other)
        ]

    def _small_floats(self, name: str) -> Quantised:
        codes, plain = self.stored[name], packed_weight(name) or name
        owner = plain.removesuffix("weight") if plain.endswith(".weight") else f"{plain}_"
        spellings = (
            f"{plain}_scale_inv",
            f"{plain}_scale",
            f"{plain}_scales",
            f"{owner}scale",
            f"{owner}qscale_weight",
        )
        if not (beside := self._beside(name, owner)):
            raise ValueError("has no scales")
        if unknown := [other for other in beside if other not in spellings] or beside[1:]:
            raise ValueError(f"comes with {unknown[0]}, which plain FP8 and MXFP4 do not have")
        scales = self.stored[beside[0]]
        is_gpt_oss = self.scheme == "mxfp4" and codes.dtype == scales.dtype == torch.uint8 and len(codes.shape) == 4
        if is_gpt_oss:
            codes = reshape(codes, (*codes.shape[:2], prod(codes.shape[2:])))
        kind = Fp4 if is_gpt_oss else self._kind_of(name, scales)
        shape = (*codes.shape[:-1], codes.shape[-1] * kind.per_byte)
        # Other tools do not agree on which dimension of fused experts a row of scales belongs to.
        is_known = len(shape) < 3 or self.scheme in ("fp8", "mxfp8", "mxfp4") or all(n == 1 for n in scales.shape[1:])
        block = _block(shape, scales.shape, self.blocks) if is_known else None
        if block is None or (is_gpt_oss and block != (1, 1, _MXFP4_BLOCK)):
            raise ValueError(f"{list(self.stored[name].shape)} does not fit its {list(scales.shape)} scales")
        form = kind(block, codes.dtype, scales.dtype, self.wants_powers_of_two)
        decoded = Dequantised(form, codes, reshape(scales, block_counts(shape, block)), shape, self.dtype)
        return Quantised(transpose(decoded) if is_gpt_oss else decoded, decoded, (name, beside[0]), is_gpt_oss)

    def _kind_of(self, name: str, scales: Lazy) -> type[SmallFloat]:
        dtype = self.stored[name].dtype
        if self.scheme == "fp8" and dtype == torch.int8:  # DeepSeek-V4 keeps its experts in FP4 beside FP8 layers
            return Fp4
        if self.scheme == "compressed-tensors" and dtype == scales.dtype == torch.uint8:  # its integers have floats
            return Fp4
        if dtype in _FP8 or (self.scheme == "fp8" and dtype in FLOATS):
            return Fp8
        raise ValueError(f"holds {dtype_name(dtype)} codes, which are neither FP8 nor MXFP4")

    def _bitsandbytes(self, name: str) -> Quantised:
        """It quantises the flattened weight, and with `nested_` tensors also the scales. The sizes are in JSON."""
        beside = self._beside(name, f"{name}.")
        parts = {other.removeprefix(f"{name}.").partition(".")[0]: self.stored[other] for other in beside}
        if "quant_state" not in parts or parts["quant_state"].nbytes > _MAX_STATE_BYTES:
            raise ValueError("has no quant_state, and of bitsandbytes' forms only those of 4 bits can be dequantised")
        try:
            state, scales = json.loads(bytes(raw_bytes(parts["quant_state"].read()))), parts["absmax"]
            if "nested_blocksize" in state:
                outer = QuantMap((state["nested_blocksize"],), reshape(parts["nested_quant_map"], (256,)))
                codes, offset = Bytes(scales), float(state["nested_offset"])
                scales = Dequantised(outer, codes, parts["nested_absmax"], scales.shape, torch.float32, offset)
            form, shape = Nf4((state["blocksize"],), reshape(parts["quant_map"], (16,))), integers(state["shape"])
            codes = Bytes(reshape(self.stored[name], (self.stored[name].numel,)))
            decoded = Dequantised(form, codes, scales, (prod(shape),), self.dtype)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise ValueError(f"has an incomplete or damaged quant_state ({cause(error)})") from error
        return Quantised(reshape(decoded, shape), decoded, (name, *beside))


def _block(shape: Shape, counts: Shape, declared: list[list[int]]) -> Shape | None:
    """The block that one scale covers. Only a declared block can be partial at the edges."""
    if len(shape) == 2 and counts[1::2] == (1, 1):  # Model Optimizer keeps the dimensions that its maximum ran over
        counts = counts[::2]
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
