"""The `triton` backend, on the main loop of `linear`."""
