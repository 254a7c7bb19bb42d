"""The plan that writes a model or an adapter, in the form that its library loads."""

from collections.abc import Iterable

import torch

from fsdp_convert.checkpoint.adapters import DIFFUSERS_LORA, PEFT_CONFIG, PEFT_WEIGHTS, as_diffusers_lora
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.options import ConvertOptions, LoadOptions
from fsdp_convert.plan.copying import json_bytes
from fsdp_convert.plan.plan import Plan, TensorFile
from fsdp_convert.plan.quantising import quantise
from fsdp_convert.plan.safetensors_layout import extra_files, safetensors_file, sharded_files
from fsdp_convert.plan.side_files import model_files
from fsdp_convert.plan.tokenizer import TokenizerChoice
from fsdp_convert.plan.usage import adapter_lines, model_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.computed import Mean, is_merged
from fsdp_convert.tensors.dtypes import FLOATS, HALVES, named_float
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype
from fsdp_convert.tensors.quantised import Codes
from fsdp_convert.tensors.rounding import Noise, Rounded


def make_plan(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    """Give each output tensor its dtype, name, file and offset. No weights are read."""
    if skeleton.adapter and options.quantize:
        raise ModelError("--quantize writes a whole model, and the checkpoint holds an adapter. Pass --merge too.")
    return _plan_adapter(skeleton, options) if skeleton.adapter else _plan_model(skeleton, options)


def _plan_model(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    architecture, weights = skeleton.architecture, cast_weights(skeleton, options)
    kept = skeleton.without_aliases(weights)
    named = architecture.name_for_disk(kept, skeleton.from_base)
    parameters = set(named.values()) - {kept[name] for name in architecture.buffers & kept.keys()}
    for name, tensor in skeleton.passthrough.items():
        wanted = output_dtype(tensor.dtype, options.dtype, skeleton.from_base.unmatched[name].dtype)
        named[name] = _rounded(name, tensor, wanted, options.rounding)
    is_rounded = any(_loses_bits(skeleton.weights[name], tensor.dtype) for name, tensor in kept.items())
    quantised, codes_of = None, {}
    if options.quantize:
        exact = architecture.name_for_disk({name: skeleton.weights[name] for name in kept}, skeleton.from_base)
        quantised = quantise(skeleton, named, exact | skeleton.passthrough, options)
        parameters |= {tensor for name, tensor in quantised.tensors.items() if named.get(name) in parameters}
        named, codes_of, is_rounded = quantised.tensors, quantised.codes_of, True
    tensor_files, index = sharded_files(named, architecture.weights_stem, options.shard_bytes(), parameters, codes_of)
    dtype = main_dtype(kept.values())
    if options.quantize == "base":
        dtype = main_dtype(skeleton.base.weights.unquantised.values()) or dtype
    files = model_files(skeleton, options.tokenizer, dtype, quantised) | index
    kind = "raw" if skeleton.is_raw else "model"
    return Plan(
        kind,
        skeleton,
        (*tensor_files, *extra_files(skeleton.extras.files)),
        files,
        skeleton.skipped,
        dtype,
        _rounding_of(named.values()) if is_rounded else None,
        model_lines(skeleton),
        quantised.form if quantised else None,
    )


def _plan_adapter(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    from fsdp_convert.skeleton.lora.serving import note_serving  # peft takes long to import

    assert skeleton.adapter is not None
    architecture, stored = skeleton.architecture, skeleton.adapter.tensors
    tensors = {
        name: _rounded(name, tensor, output_dtype(tensor.dtype, options.dtype, None), options.rounding)
        for name, tensor in stored.items()
    }
    files: dict[str, bytes] = {}
    if architecture.has_diffusers_lora:
        tensor_file = _diffusers_file(skeleton, tensors)
    else:
        tensor_file, files = peft_files(skeleton, tensors)
        if chain := architecture.chain:  # it is loaded from the adapter's folder alone, tokenizer and all
            files |= {path: json_bytes(document) for path, document in chain.files.items()}
        files |= TokenizerChoice(skeleton, options.tokenizer).choose(from_base=bool(chain)).files
        note_serving(skeleton)
        _note_padding(skeleton)
    is_rounded = any(_loses_bits(stored[name], tensor.dtype) for name, tensor in tensors.items())
    rounding = _rounding_of(tensors.values()) if is_rounded else None
    tensor_files, dtype = (tensor_file, *extra_files(skeleton.extras.files)), main_dtype(tensors.values())
    return Plan("adapter", skeleton, tensor_files, files, skeleton.skipped, dtype, rounding, adapter_lines(skeleton))


def peft_files(skeleton: Skeleton, tensors: dict[str, Lazy]) -> tuple[TensorFile, dict[str, bytes]]:
    assert skeleton.adapter is not None
    tensor_file = safetensors_file(PEFT_WEIGHTS, dict(sorted(tensors.items())), set(tensors.values()))
    return tensor_file, {PEFT_CONFIG: json_bytes(dict(sorted(skeleton.adapter.config.items())))}


def _diffusers_file(skeleton: Skeleton, tensors: dict[str, Lazy]) -> TensorFile:
    assert skeleton.adapter is not None
    part = skeleton.architecture.lora_prefix
    named, metadata = as_diffusers_lora(skeleton.adapter.config, dict(sorted(tensors.items())), part)
    if part and (others := [name for name in named if "lora_" not in name]):
        skeleton.notes.add(
            "warning",
            "more-than-lora",
            f"the adapter holds more than LoRA ({others[0]}), which a pipeline's load_lora_weights may refuse or skip. "
            "--merge keeps all of it",
        )
    return safetensors_file(DIFFUSERS_LORA, named, set(named.values()), metadata)


def _note_padding(skeleton: Skeleton) -> None:
    """An adapter has no model config in which the padding could be recorded."""
    architecture = skeleton.architecture
    if architecture.task_type != "SEQ_CLS":
        return
    if getattr(architecture.as_base(skeleton.base.plain_config).text_settings, "pad_token_id", None) is None:
        used = getattr(architecture.text_settings, "pad_token_id", None)
        skeleton.notes.add(
            "note",
            "no-pad-token",
            "the base's config has no pad_token_id, which a classifier needs for batches: after loading, set "
            f"model.config.pad_token_id to {'the id that training padded with' if used is None else used}",
        )


def output_dtype(stored: torch.dtype, choice: str, base: torch.dtype | None) -> torch.dtype:
    """`auto` only narrows master weights: it never widens, and never swaps one 16-bit type for the other."""
    if stored not in FLOATS or choice == "keep":
        return stored
    if choice == "auto":
        return base if base is not None and base in HALVES and stored not in HALVES else stored
    return named_float(choice) or stored


def _named_dtype(config: Json) -> torch.dtype | None:
    levels = [config, config.get("text_config") or {}]
    found = (named_float(level.get(key)) for level in levels for key in ("dtype", "torch_dtype"))
    return next(filter(None, found), None)


def cast_weights(skeleton: Skeleton, options: ConvertOptions | LoadOptions) -> dict[str, Lazy]:
    """The model's tensors in their output dtypes. Tied names still share one object."""
    architecture, choice = skeleton.architecture, options.dtype
    base = with_aliases(skeleton.pretrained.tensors, architecture.declared_ties)
    usual = main_dtype(base.values()) or main_dtype(skeleton.base.weights.unquantised.values())
    if usual is None and not skeleton.base.is_own_config:
        usual = _named_dtype(architecture.as_base(skeleton.base.config).config)
    dtypes: dict[Lazy, torch.dtype] = {}
    for name, tensor in skeleton.weights.items():
        like = base[name].dtype if name in base else usual if name in architecture.parameters else None
        dtype = output_dtype(tensor.dtype, choice, like)
        if (choice != "auto" or name not in base) and architecture.stays_float32(name, dtype):
            dtype = tensor.dtype
        dtypes.setdefault(tensor, dtype)
    # The first in the alphabet, so that the noise does not depend on which of its tied names a trainer saved.
    names = {skeleton.weights[name]: name for name in sorted(skeleton.weights, reverse=True)}
    results = {tensor: _rounded(names[tensor], tensor, dtype, options.rounding) for tensor, dtype in dtypes.items()}
    return {name: results[tensor] for name, tensor in skeleton.weights.items()}


def _rounded(name: str, tensor: Lazy, dtype: torch.dtype, rounding: str) -> Lazy:
    """`auto` rounds master weights to nearest, since mixed-precision training computed with exactly those values."""
    is_stochastic = rounding == "stochastic" or (rounding == "auto" and is_merged(tensor))
    if is_stochastic and dtype in HALVES and _loses_bits(tensor, dtype):
        return Rounded(tensor, dtype, Noise(name, tensor.shape))
    return cast(tensor, dtype)


def _loses_bits(tensor: Lazy, dtype: torch.dtype) -> bool:
    """Merges and means are computed in float32, whatever their own dtype is."""
    if dtype in HALVES and (is_merged(tensor) or any(isinstance(node, Mean) for node in tensor.nodes())):
        return True
    return dtype != tensor.dtype and dtype.itemsize <= tensor.dtype.itemsize


def _rounding_of(written: Iterable[Lazy]) -> str:
    """An output counts as stochastic if any of its tensors is."""
    nodes = (node for tensor in written for node in tensor.nodes())
    return "stochastic" if any(isinstance(node, Rounded | Codes) and node.noise for node in nodes) else "nearest"
