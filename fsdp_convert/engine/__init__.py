"""A `Plan` to weight files, or an `Assembly` to a live model, through `torch.distributed.checkpoint.load`."""
