"""The `load_model` verb: a live model straight from the shards."""

import warnings
from dataclasses import replace
from typing import Any

from fsdp_convert.commands.run import Job
from fsdp_convert.engine.live import load_live, load_with_peft
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.options import LoadOptions, StrPath
from fsdp_convert.plan.model import cast_weights
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import enforce_strict


def _keep_model(group: Group, assembly: Assembly, options: LoadOptions, generation: dict[str, Any]) -> None:
    group.kept = _with_generation(load_live(group, assembly, options.device, options.threads), generation)


def _keep_peft_model(
    group: Group, assembly: Assembly, options: LoadOptions, generation: dict[str, Any], initialise: bool
) -> None:
    device = "cpu" if group.size > 1 else options.device
    model = load_with_peft(assembly, initialise, device, options.threads, in_float32=initialise)
    group.kept = _with_generation(model, generation)


def _with_generation(model: Any, generation: dict[str, Any]) -> Any:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if generation:
        inner.generation_config = type(inner.generation_config).from_dict(generation)
    return model


def load(path: StrPath, options: LoadOptions, group: Group) -> None:
    """Leave the model in each rank's `group.kept`."""
    from fsdp_convert.plan.side_files import generation_config

    job = Job(path, options, group)
    checkpoint, notes = job.only_checkpoint()
    skeleton = job.skeleton(checkpoint, notes)
    skeleton = job.merged(skeleton, notes) if options.merge else skeleton
    skeleton.require_frozen_weights("a live model")
    generation = generation_config(skeleton, checkpoint, None, notes) if skeleton.model.can_generate() else {}
    if options.strict:
        enforce_strict(notes, [])
    for note in notes:
        if note.kind == "warning":
            warnings.warn(note.text.replace("written under extra/", "not loaded"), stacklevel=2)
    assembly = replace(skeleton.assembly, weights=cast_weights(skeleton, options.dtype))
    skeleton.base.fetch(assembly.tensors())
    if skeleton.adapter:
        from fsdp_convert.libraries.peft.merge import why_not_streamed

        if why_not_streamed(skeleton.adapter):
            group.run(_keep_peft_model, assembly, options, generation, skeleton.adapter.needs_initialiser)
            return
    group.run(_keep_model, assembly, options, generation)
