"""`--merge`: an adapter folded into the weights that it adapts."""

from fsdp_convert.engine.live import load_with_peft
from fsdp_convert.errors import ModelError
from fsdp_convert.skeleton.skeleton import Skeleton


def merged(skeleton: Skeleton, threads: int | None) -> Skeleton:
    """The merge is lazy where its formula is known here. Otherwise PEFT makes it in memory."""
    if (adapter := skeleton.adapter) is None:
        raise ModelError("--merge needs an adapter, and the checkpoint holds a full model. Drop the flag.")
    from fsdp_convert.libraries.peft import merge

    adapter.require_mergeable()
    skeleton.require_frozen_weights("a merge")
    if not (variant := adapter.why_not_streamed):
        return skeleton.with_merged(merge.merged_weights(adapter.model, adapter.weights, adapter.tensors))
    skeleton.notes.add(
        "note", "merged-in-memory", f"{variant} is merged by PEFT itself, which needs the whole model in memory"
    )
    skeleton.base.fetch(skeleton.weights.values())
    model = load_with_peft(skeleton.assembly, adapter.needs_initialiser, "cpu", threads, in_float32=True)
    return skeleton.with_merged(merge.weights_after_peft_merge(model, adapter.weights))
