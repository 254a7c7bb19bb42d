"""A `Checkpoint` and its base to the exact model, without weights. All use of transformers and peft is here."""
