"""Tests of finding and reading checkpoints."""
