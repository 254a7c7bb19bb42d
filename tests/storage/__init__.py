"""Bases and checkpoints that are not on this machine."""
