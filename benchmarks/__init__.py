"""Time and peak memory of fsdp-convert, beside the other ways to do the same jobs."""
