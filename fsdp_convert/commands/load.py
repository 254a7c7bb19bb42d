"""The `load_model` verb: a live model straight from the shards."""

import warnings
from dataclasses import replace
from typing import Any

from fsdp_convert.checks.levels import Verification
from fsdp_convert.distributed.group import Group
from fsdp_convert.engine.live import load_live, load_with_peft
from fsdp_convert.libraries.architecture import ModelSpec, unwrapped
from fsdp_convert.messages import some
from fsdp_convert.options import LoadOptions, StrPath
from fsdp_convert.plan.model import cast_weights
from fsdp_convert.plan.side_files import generation_config
from fsdp_convert.reports import enforce_strict
from fsdp_convert.run import Run, ignored_option_notes, merged
from fsdp_convert.skeleton.extras import EXTRA_FOLDER
from fsdp_convert.skeleton.skeleton import Skeleton


def load(path: StrPath, options: LoadOptions, group: Group) -> None:
    """Leave the model in each rank's `group.kept`."""
    run = Run(group)
    opened = run.open_one_step(path, options)
    with opened.checkpoint() as checkpoint:
        skeleton = run.skeleton(checkpoint, options, opened.notes)
        skeleton = merged(skeleton, options.threads) if options.merge else skeleton
        skeleton.require_frozen_weights("a live model")
        generation = generation_config(skeleton, None) if skeleton.architecture.generates else {}
        Verification(skeleton, group, options).check_source()
        ignored = ignored_option_notes(skeleton, options)
        if options.strict:
            enforce_strict([*skeleton.notes, *ignored], [])
        for note in (*(note for note in skeleton.notes if note.kind == "warning"), *ignored):  # there is no report
            warnings.warn(_not_loaded(skeleton) if note.code == "extra-tensors" else note.text, stacklevel=2)
        spec, adapter = replace(skeleton.spec, weights=cast_weights(skeleton, options)), skeleton.adapter
        skeleton.base.fetch(spec.tensors())
        initialise = adapter.needs_initialiser if adapter and adapter.why_not_streamed else None
        run.group.run(_keep_model, spec, options, generation, initialise)


def _not_loaded(skeleton: Skeleton) -> str:
    files = [tensors for path, tensors in skeleton.extras.files.items() if path.startswith(EXTRA_FOLDER)]
    names = some((name for tensors in files for name in tensors), 3)
    return f"{names}: no place in {skeleton.architecture.class_name}, so not loaded"


def _keep_model(
    group: Group, spec: ModelSpec, options: LoadOptions, generation: dict[str, Any], initialise: bool | None
) -> None:
    """`initialise` is None unless PEFT must set the adapter up on real weights. If True, that changes them."""
    if initialise is None:
        group.kept = load_live(group, spec, options.device, options.threads)
    else:
        device = "cpu" if group.size > 1 else options.device
        group.kept = load_with_peft(spec, initialise, device, options.threads, in_float32=initialise)
    if generation:
        inner: Any = unwrapped(group.kept)
        # With this flag on, transformers 4 looks for a hash that only its own loaders set.
        inner.generation_config = type(inner.generation_config).from_dict(generation | {"_from_model_config": False})
