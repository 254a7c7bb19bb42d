"""The plan that consolidates a checkpoint under its own names, with no model in view."""

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.options import ConvertOptions
from fsdp_convert.plan.dtypes import cast_all
from fsdp_convert.plan.plan import Plan
from fsdp_convert.plan.safetensors_sink import sharded_sinks
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.dtypes import SAFETENSORS_NAMES, dtype_name, is_lossy
from fsdp_convert.tensors.lazy import Lazy, main_dtype


def raw_tensors(checkpoint: Checkpoint) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors under the names that `load_state_dict` takes, and the fate of the others."""
    tensors, select = checkpoint.tensors, checkpoint.select
    if select is not None:
        sections = {key: f".{section or 'model.'}" for key, section in checkpoint.sections.items()}
        tensors = {key: tensor for key, tensor in tensors.items() if f".{select}." in sections[key]}
        if not tensors:
            parts = some(sorted({section.strip(".") or "model" for section in checkpoint.sections.values()}))
            raise CheckpointError(f"--select {select} does not name a part of {checkpoint.place}. It holds: {parts}.")
    unused = {key: str(fate) for key, fate in checkpoint.set_aside.items()} | {
        key: "not selected" for key in checkpoint.tensors if key not in tensors
    }
    prefixes = {checkpoint.sections[key] for key in tensors}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}, unused


def plan_raw(checkpoint: Checkpoint, options: ConvertOptions, notes: Notes) -> Plan:
    stored, unused = raw_tensors(checkpoint)
    if odd := [f"{name} ({dtype_name(t.dtype)})" for name, t in stored.items() if t.dtype not in SAFETENSORS_NAMES]:
        raise CheckpointError(f"safetensors has no type for {some(odd)}. Save those tensors in another dtype.")
    if any(name.endswith("flat_param") for name in stored):
        notes.add("warning", "the tensors are FSDP's flat parameters, which only --base can cut back into named ones")
    if checkpoint.contents.format == "per-rank safetensors":
        notes.add("warning", "these files store no whole shapes, so without --base a lost last rank cannot be noticed")
    tensors = cast_all(stored, options.dtype)
    sinks, index = sharded_sinks(tensors, options.shard_bytes())
    is_rounded = any(is_lossy(stored[name].dtype, tensor.dtype) for name, tensor in tensors.items())
    return Plan("raw", tuple(sinks), index, unused, main_dtype(tensors.values()), is_rounded)
