"""Staged output to its final folder or Hub repo."""
