"""`--quantize`: which of a model's weights are written quantised, in which form, and how the output declares that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from fsdp_convert.checkpoint.quantisation import DECLARING_FILES, Quantised, declared_in
from fsdp_convert.checkpoint.training_state import is_activation_scale, is_quantizer_state
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture, Json
from fsdp_convert.libraries.state import LoadResult
from fsdp_convert.messages import some
from fsdp_convert.options import ConvertOptions
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import Lazy, cast
from fsdp_convert.tensors.quantised import Codes, Fp8, Scales, SmallFloat
from fsdp_convert.tensors.views import reshape

Tensors = dict[str, Lazy]

_SIDES = (128, 64, 32, 16)  # of a block. The fastest kernels take only the first, so the others are a last resort.


@dataclass
class Quantisation:
    """The tensors of a quantised output, and what declares them."""

    form: str  # of its first weight
    config: Json  # the declarations, nested as config.json holds them
    files: dict[str, bytes] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)
    codes_of: dict[str, str] = field(default_factory=dict)  # the name of the codes that each tensor of scales follows

    def add(self, parts: tuple[str, ...], codes: Lazy, scales: Lazy) -> None:
        self.tensors |= {parts[0]: codes, parts[1]: scales}
        self.codes_of[parts[1]] = parts[0]


def quantise(skeleton: Skeleton, plain: Tensors, exact: Tensors, options: ConvertOptions) -> Quantisation:
    """`plain` is what an unquantised output would hold, and `exact` the same before any cast."""
    return (_as_the_base if options.quantize == "base" else _as_block_fp8)(skeleton, plain, exact, options.rounding)


def _as_the_base(skeleton: Skeleton, plain: Tensors, exact: Tensors, rounding: str) -> Quantisation:
    base, weights = skeleton.base.chain[-1], skeleton.base.weights  # the model beneath any adapters declares the form
    _require_the_base_s_form(skeleton, exact)
    files = {name: (base.folder / name).read() for name in DECLARING_FILES if name in base.folder.files()}
    forms = {
        name: form for name, each in weights.quantised.items() if isinstance(form := each.decoded.form, SmallFloat)
    }
    result = Quantisation(next(iter(forms.values())).name, declared_in(base.config), files)
    for name, tensor in plain.items():
        if (before := weights.quantised.get(name)) is None:
            dtype = weights.unquantised.get(name, tensor).dtype
            result.tensors[name] = tensor if tensor.dtype == dtype else cast(exact[name], dtype)
            continue
        codes, scales = (weights.stored[part] for part in before.parts)
        if exact[name] is not before.weight:
            new = Scales(name, before.laid_out(exact[name]), forms[name], before.decoded.scales)
            encoded = Codes(new, is_stochastic=rounding != "nearest")
            codes, scales = reshape(encoded, codes.shape), reshape(new, scales.shape)
        result.add(before.parts, codes, scales)
    result.tensors |= _calibrated_state(skeleton, result.tensors)
    return result


def _require_the_base_s_form(skeleton: Skeleton, exact: Tensors) -> None:
    base, weights = skeleton.base, skeleton.base.weights
    is_writable = all(
        isinstance(each.decoded.form, SmallFloat) and len(each.weight.shape) > 1 for each in weights.quantised.values()
    )
    # The base's config would have loaders expect codes for a new layer. It already says how to load a tied head.
    unexpected = [
        name
        for name, tensor in exact.items()
        if (name in weights.quantised and tensor.shape != weights.quantised[name].weight.shape)
        or (name not in weights.tensors and tensor.shape[1:] and not _is_embedding(skeleton.architecture, name))
    ]
    if not weights.scheme:
        reason = "it is not quantised"
    elif weights.obstacle or not is_writable:
        reason = weights.obstacle or f"it uses {weights.scheme}"
        reason += ". Only FP8 and MXFP4 are written, and no scheme that needs calibration"
    elif not weights.quantised:
        reason = base.fault or "it has no quantised weights that can be read here"
    elif unexpected:
        reason = f"it has no form, and no calibrated scales, for {some(unexpected, 2)} in the trained shape"
    else:
        return
    raise ModelError(
        f"--quantize base cannot write the form of {base.name}: {reason.removesuffix('.')}. Pass --quantize fp8, or "
        "drop the flag and quantise the plain output with another tool."
    )


def _is_embedding(architecture: Architecture, key: str) -> bool:
    return architecture.memory_name(key)[0] in architecture.embeddings


def _calibrated_state(skeleton: Skeleton, written: Tensors) -> Tensors:
    """What the base's quantiser stored beside its weights, for the modules that the output still has."""
    weights, modules = skeleton.base.weights, _modules_above(written)
    state = {
        name: tensor
        for name, tensor in weights.stored.items()
        if is_quantizer_state(name) and name not in written and name.rpartition(".")[0] in modules
    }
    if scales := [name for name in state if is_activation_scale(name)]:
        skeleton.notes.add(
            "assumption",
            "activation-scales-kept",
            f"the base's calibrated activation scales ({some(scales, 1)}) still fit. If training changed the range of "
            "the activations, use --quantize fp8, which scales them as the model runs",
        )
    return state


def _modules_above(names: Iterable[str]) -> set[str]:
    return {"", *(module for name in names for module in accumulate(name.split(".")[:-1], "{}.{}".format))}


class _Layers(NamedTuple):
    """Linear layers that a server may fuse, and that must therefore all be quantised or all be plain."""

    names: list[str]  # in memory
    keys: list[str]  # in a plain output
    matrices: Tensors  # in a quantised one

    def fit(self, side: int) -> bool:
        """transformers takes the block's size from the scales' shape, so it would misread a partial block."""
        return all(
            key.endswith(".weight") and len(matrix.shape) == 2 and not any(size % side for size in matrix.shape)
            for key, matrix in self.matrices.items()
        )


def _as_block_fp8(skeleton: Skeleton, plain: Tensors, exact: Tensors, rounding: str) -> Quantisation:
    """The form of DeepSeek-V3, which transformers, vLLM and SGLang load."""
    candidates = list(_linear_layers(skeleton, exact))
    if (side := next((side for side in _SIDES if any(layers.fit(side) for layers in candidates)), None)) is None:
        raise ModelError(
            f"--quantize fp8 finds no layer in {skeleton.architecture.class_name} that loaders would read as FP8: a "
            f"transformers model's Linear layers or experts, in sizes that {_SIDES[-1]} divides. Drop the flag."
        )
    chosen = [layers for layers in candidates if layers.fit(side)]
    _note_sizes(skeleton, side, [name for layers in candidates if not layers.fit(side) for name in layers.names])
    result = Quantisation(Fp8.name, {"quantization_config": _fp8_config(skeleton, exact, chosen, side)})
    form = Fp8((side, side), torch.float8_e4m3fn)
    replaced: dict[str, Tensors] = {key: {} for layers in chosen for key in layers.keys}
    replaced |= {layers.keys[0]: layers.matrices for layers in chosen}
    for key, tensor in plain.items():
        if key not in replaced:
            result.tensors[key] = tensor
        for name, matrix in replaced.get(key, {}).items():
            earlier = _scales_in_the_base(skeleton.base.weights.quantised.get(name), matrix, form)
            scales = Scales(name, matrix, form, earlier)
            is_stochastic = rounding == "stochastic" or (rounding == "auto" and earlier is not None)
            result.add((name, f"{name}_scale_inv"), Codes(scales, is_stochastic=is_stochastic), scales)
    return result


def _scales_in_the_base(before: Quantised | None, matrix: Lazy, form: Fp8) -> Lazy | None:
    """A base that has this very form is no first quantisation: rounding to nearest would bring its weights back."""
    if before is None or before.weight.shape != matrix.shape:
        return None
    old = before.decoded.form
    is_same = isinstance(old, Fp8) and (old.block, old.limits) == (form.block, form.limits)
    return before.decoded.scales if is_same else None


def _linear_layers(skeleton: Skeleton, exact: Tensors) -> Iterator[_Layers]:
    """Those of the model's body that loaders can replace with their FP8 layers."""
    architecture, keys_of = skeleton.architecture, defaultdict(list)
    if not architecture.reads_text:  # only transformers' loader reads this form
        return
    for key in exact:
        keys_of[architecture.memory_name(key)[0]].append(key)
    shared = {*architecture.embeddings, *(name for group in architecture.ties for name in group)}
    for names in _fusable(architecture.module, "", type(architecture.text_settings), is_text=False):
        is_in_body = all(name.startswith(architecture.backbone or "") and name not in shared for name in names)
        keys = [key for name in names for key in keys_of[name]]
        if keys and is_in_body and not any(architecture.stays_float32(name, torch.float16) for name in names):
            matrices = {key: exact[key] for key in keys}
            if any(len(matrix.shape) > 2 for matrix in matrices.values()):  # loaders read FP8 experts one by one
                matrices = architecture.name_for_disk({name: skeleton.weights[name] for name in names}, LoadResult())
            yield _Layers(names, keys, matrices)


def _fusable(module: torch.nn.Module, prefix: str, text_config: type, *, is_text: bool) -> Iterator[list[str]]:
    """The language model's weights, grouped where they can take the same input. A tower has a config of its own."""
    is_text = type(module.config) is text_config if hasattr(module, "config") else is_text
    children = dict(module.named_children())
    experts = [name for name, child in children.items() if "experts" in f"{name} {type(child).__name__}".lower()]
    groups = defaultdict(list)
    for name, child in children.items():
        if experts and name not in experts and sum(weight.ndim > 1 for weight in child.parameters()) == 1:
            continue  # a lone matrix beside the experts is their router
        if type(child) is torch.nn.Linear:
            groups[child.in_features].append(f"{prefix}{name}.weight")
        else:
            yield from _fusable(child, f"{prefix}{name}.", text_config, is_text=is_text)
    stacked = [prefix + name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    if is_text:
        yield from groups.values()
        yield from [stacked] if stacked and prefix.endswith(".experts.") else []


def _fp8_config(skeleton: Skeleton, exact: Tensors, chosen: list[_Layers], side: int) -> Json:
    """Plain modules are listed by their names on disk, for servers, and in memory, for transformers."""
    shapes = skeleton.architecture.shapes | {key: tensor.shape for key, tensor in exact.items()}
    coded = _modules_above(name for layers in chosen for name in [*layers.names, *layers.keys])
    plain = sorted({name.rpartition(".")[0] for name, shape in shapes.items() if len(shape) > 1} - coded)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [side, side],
        "modules_to_not_convert": plain,
        "ignored_layers": plain,  # older releases of vLLM and SGLang read only this name
    }


def _note_sizes(skeleton: Skeleton, side: int, left: list[str]) -> None:
    if side != _SIDES[0]:
        skeleton.notes.add(
            "note",
            "small-fp8-blocks",
            f"the blocks are {side} by {side}, since {_SIDES[0]} divides no layer's sizes. Some servers' kernels "
            f"take only {_SIDES[0]}",
        )
    if left:
        skeleton.notes.add(
            "note",
            "layers-left-plain",
            f"not quantised, since loaders would misread them as FP8 in blocks of {side}: {some(left, 2)}",
        )
