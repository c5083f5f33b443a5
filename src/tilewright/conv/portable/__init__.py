"""The `triton` backend: an implicit GEMM and a depthwise kernel, for any recent GPU."""
