"""The rows that Megatron adds to the embeddings and the head, so that they divide among tensor-parallel ranks."""

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.trainers import MEGATRON
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.views import narrow

_LIKELY_DIVISORS = (1, 2, 4, 8, 16, 32, 64, 128)  # the default is the last, and Megatron Bridge halves it
KEEP_ROWS = "put the trained tokenizer.json in the run folder"


def was_cut(notes: Notes) -> bool:
    return any(note.code in ("padding-cut", "padding-assumed") for note in notes)


def without_padding(
    tensors: dict[str, Lazy], checkpoint: Checkpoint, architecture: Architecture, notes: Notes
) -> dict[str, Lazy]:
    """Cut the embeddings and the head to the base's vocabulary, unless anything shows that the vocabulary grew."""
    if checkpoint.trainer is not MEGATRON or not (wanted := architecture.vocabulary):
        return tensors
    names = tuple(filter(None, architecture.embeddings))
    padded = {key: t for key, t in tensors.items() if key.endswith(names) and t.shape[:1] > (wanted,)}
    if not padded:
        return tensors
    rows, tokens = max(tensor.shape[0] for tensor in padded.values()), _token_count(checkpoint)
    is_only_evidence = tokens and not _count(checkpoint, "make_vocab_size_divisible_by")
    if tokens > wanted or not (is_only_evidence or rows in _padded_sizes(wanted, checkpoint)):
        return tensors
    text = f"cut the embeddings from {rows} rows to the base's {wanted}"
    if tokens:
        notes.add("note", "padding-cut", f"{text}; the run had {tokens} tokens, and the rest is Megatron's padding")
    else:
        text += f", taking the rest for Megatron's padding. If training added tokens, {KEEP_ROWS}"
        notes.add("assumption", "padding-assumed", text)
    return tensors | {key: narrow(tensor, 0, 0, wanted) for key, tensor in padded.items()}


def _token_count(checkpoint: Checkpoint) -> int:
    """The run's vocabulary before padding, by its settings and its tokenizer. It is zero if neither tells."""
    tokenizer = checkpoint.sidecars.json("tokenizer.json", in_run_folder=True)
    added = [token["id"] + 1 for token in tokenizer.get("added_tokens", ())]
    return max(_count(checkpoint, "vocab_size"), len(tokenizer.get("model", {}).get("vocab", ())), *added)


def _padded_sizes(vocabulary: int, checkpoint: Checkpoint) -> set[int]:
    """Megatron rounds up to a multiple of a divisor times the tensor-parallel size. A step may record neither."""
    divisor, size = _count(checkpoint, "make_vocab_size_divisible_by"), _count(checkpoint, "tensor_model_parallel_size")
    world_size = checkpoint.contents.world_size
    sizes = [size] if size else [size for size in range(1, world_size + 1) if world_size % size == 0]
    multiples = (each * size for each in ([divisor] if divisor else _LIKELY_DIVISORS) for size in sizes)
    return {vocabulary + -vocabulary % multiple for multiple in multiples}


def _count(checkpoint: Checkpoint, name: str) -> int:
    return value if isinstance(value := checkpoint.settings.get(name), int) else 0
