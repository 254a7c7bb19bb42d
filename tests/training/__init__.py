"""Real checkpoints from real gloo ranks, each beside the truth about the model that was live when it was saved."""
