"""The PyTorch runner. Only this package imports `torch` or `triton`."""
