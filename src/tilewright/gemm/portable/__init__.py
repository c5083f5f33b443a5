"""The `triton` backend: one plain Triton kernel for any strides and any recent GPU."""
