"""Checkpoints of other frameworks, each with the tool that converts it."""

import re
from collections.abc import Collection, Iterable

from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place

_MEGATRON = ("a Megatron-LM or NeMo checkpoint", "Megatron Bridge, or Megatron-LM's tools/checkpoint/convert.py")
_BY_FILE = {
    r"zero_to_fp32\.py|.*mp_rank_\d+_(model|optim)_states\.pt": (
        "a DeepSpeed checkpoint",
        "the zero_to_fp32.py script that DeepSpeed saves beside it",
    ),
    r"mp_rank_\d+(_\d+)*|common\.pt|.*\.nemo": _MEGATRON,
    r"_CHECKPOINT_METADATA|manifest\.ocdbt|flax_model.*\.msgpack": (
        "a JAX checkpoint",
        "Orbax or your trainer's exporter",
    ),
    r".*\.data-\d{5}-of-\d{5}|tf_model\.h5|saved_model\.pb": (
        "a TensorFlow checkpoint",
        "transformers 4's from_tf=True",
    ),
    r".*\.gguf": ("a GGUF file", "transformers' from_pretrained(gguf_file=...)"),
    r"consolidated\.\d\d\.pth": ("a checkpoint in Meta's own format", "transformers' convert_llama_weights_to_hf.py"),
    r".*rank-\d+-of-\d+\.pth|rank\d+-of-\d+-.*\.bin": (
        "a PyTorch/XLA FSDP checkpoint",
        "python -m torch_xla.distributed.fsdp.consolidate_sharded_ckpts",
    ),
}


def _refusal(place: Place, kind: str, tool: str) -> CheckpointError:
    return CheckpointError(f"{place} is {kind}, not an FSDP one. Convert it with {tool}.")


def refuse_foreign_names(place: Place, names: Collection[str]) -> None:
    for pattern, (kind, tool) in _BY_FILE.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise _refusal(place, kind, tool)


def refuse_foreign_files(folder: Place, depth: int = 0) -> None:
    refuse_foreign_names(folder, folder.entries)
    if depth:
        for name in folder.folders()[:32]:
            refuse_foreign_files(folder / name, depth - 1)


def refuse_foreign_keys(place: Place, keys: Iterable[str]) -> None:
    if any(".self_attention.linear_qkv." in key for key in keys):
        raise _refusal(place, *_MEGATRON)
