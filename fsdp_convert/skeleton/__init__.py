"""Which stored tensor is which of the model's, and which are skipped."""
