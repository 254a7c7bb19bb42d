"""Convert a tiny random model of every causal-LM and image-text-to-text class: `python -m tests.sweep`."""
