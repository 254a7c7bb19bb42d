"""The plan that writes a whole model, as its library's loader reads it."""

from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.adapter import plan_adapter
from fsdp_convert.plan.dtypes import cast_weights, output_dtype
from fsdp_convert.plan.plan import Plan
from fsdp_convert.plan.safetensors_sink import extra_sinks, sharded_sinks
from fsdp_convert.plan.side_files import model_files
from fsdp_convert.plan.usage import model_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import HALVES, is_lossy
from fsdp_convert.tensors.lazy import Lazy, cast, main_dtype


def make_plan(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    """Give each output tensor its dtype, name, file and offset. No weights are read."""
    return plan_adapter(skeleton, options) if skeleton.adapter else _plan_model(skeleton, options)


def _without_aliases(skeleton: Skeleton, weights: dict[str, Lazy]) -> dict[str, Lazy]:
    """Each tied tensor under the names that the base stores it under, or else once."""
    architecture, in_base = skeleton.architecture, skeleton.from_base.tensors
    dropped: set[str] = set()
    for group in architecture.ties:
        if len({weights.get(name) for name in group}) == 1:
            dropped |= set(group) - set([name for name in group if name in in_base] or group[:1])
    return {name: weights[name] for name in architecture.shapes if name in weights and name not in dropped}


def _plan_model(skeleton: Skeleton, options: ConvertOptions) -> Plan:
    architecture, weights = skeleton.architecture, cast_weights(skeleton, options.dtype)
    kept = _without_aliases(skeleton, weights)
    named = architecture.name_for_disk(kept, skeleton.from_base)
    parameters = set(named.values()) - {kept[name] for name in architecture.buffers & kept.keys()}
    for name, tensor in skeleton.carried.items():
        named[name] = cast(tensor, output_dtype(tensor.dtype, options.dtype, skeleton.from_base.unplaced[name].dtype))
    sinks, index = sharded_sinks(named, architecture.weights_stem, options.shard_bytes(), parameters)
    dtype = main_dtype(kept.values())
    files = model_files(skeleton, options.tokenizer, dtype) | index
    is_rounded = any(is_lossy(skeleton.weights[name].dtype, tensor.dtype) for name, tensor in kept.items())
    if skeleton.unmerged and dtype in HALVES and not is_rounded:
        skeleton.notes.add("note", "merge-rounded", "the merge is rounded to 16 bits (--dtype float32 is exact)")
    kind = "model" if architecture.library else "raw"
    return Plan(
        kind,
        skeleton,
        (*sinks, *extra_sinks(skeleton.extras.files)),
        files,
        skeleton.fates,
        dtype,
        is_rounded,
        model_lines(skeleton),
    )
