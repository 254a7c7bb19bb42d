"""FSDP shards to Hugging Face models."""
