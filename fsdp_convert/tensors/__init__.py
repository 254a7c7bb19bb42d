"""Tensors that are described but not yet read: boxes, lazy tensors and proxies."""
