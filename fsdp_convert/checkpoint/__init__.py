"""A path to a `Checkpoint`: named lazy tensors, and what the trainer recorded. Nothing here knows of models."""
