"""The `triton` backend, which filters with scalar arithmetic."""
