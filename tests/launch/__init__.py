"""The launch scripts."""
