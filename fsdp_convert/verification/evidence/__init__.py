"""Checks against what the converter did not make: the base, the shard files themselves, and the live model."""
