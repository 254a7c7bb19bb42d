"""The adapter in a checkpoint, and the frozen weights that it was trained on."""
