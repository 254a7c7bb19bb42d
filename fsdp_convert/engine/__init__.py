"""A `Plan` to weight files, or an `ModelSpec` to a live model, through `torch.distributed.checkpoint.load`."""
