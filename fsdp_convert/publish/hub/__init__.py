"""Pushing an output to the Hugging Face Hub."""
