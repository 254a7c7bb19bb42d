"""The sizes of the models that are benchmarked."""

from itertools import pairwise

MODEL = "pytorch_model_fsdp_0"  # the folder in which Trainer saves a model's shards

# hidden size, layers, heads
PYTHIA = {
    "pythia-6.9b": (4096, 32, 32),
    "pythia-2.8b": (2560, 32, 32),
    "pythia-410m": (1024, 24, 16),
    "pythia-70m": (512, 6, 8),
    "pythia-14m": (128, 6, 4),
}
# The second of each pair has a fifth to a seventh of the first one's parameters.
SMALLER = dict(pairwise(list(PYTHIA)[1:]))
LARGER = {smaller: larger for larger, smaller in pairwise(PYTHIA)}
PYTHIA["pythia-1.4b"] = (2048, 24, 16)  # outside those pairs

LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}

# The shapes `moe-LAYERSxEXPERTS` and `dense-LAYERSxHIDDEN` have so few values that only the cost per tensor shows.
TINY_QWEN3 = {
    "vocab_size": 256,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "tie_word_embeddings": False,
}
TINY_EXPERTS = {"hidden_size": 8, "moe_intermediate_size": 8, "num_experts_per_tok": 2}


def moe_tensor_count(layers: int, experts: int) -> int:
    """A layer has six tensors for attention, two norms, a router, and three matrices for each expert."""
    return layers * (9 + 3 * experts) + 3
