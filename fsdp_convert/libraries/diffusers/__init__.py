"""diffusers' models."""
