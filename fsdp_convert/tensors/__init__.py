"""The vocabulary of every stage: boxes, lazy tensors, stores and the group."""
