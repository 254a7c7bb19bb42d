"""Tiny checkpoints from the model code of real trainers, each with the logits that the live model gave."""
