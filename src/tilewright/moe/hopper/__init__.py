"""The `hopper` backend, on the main loop of `linear`."""
