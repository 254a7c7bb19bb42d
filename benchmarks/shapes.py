"""The sizes of the models that are benchmarked."""

# hidden size, layers, heads
PYTHIA = {
    "pythia-2.8b": (2560, 32, 32),
    "pythia-410m": (1024, 24, 16),
    "pythia-70m": (512, 6, 8),
    "pythia-14m": (128, 6, 4),
}
# Each has a fifth to a seventh of the parameters of the one before it.
SMALLER = dict(zip(PYTHIA, list(PYTHIA)[1:]))

LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
