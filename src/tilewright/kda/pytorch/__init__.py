"""The `torch` backend: a chunked form in plain PyTorch, for any device, size and dtype."""
