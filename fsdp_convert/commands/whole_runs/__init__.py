"""The verbs that work on several checkpoints at once."""
