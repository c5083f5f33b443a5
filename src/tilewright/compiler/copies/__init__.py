"""Asynchronous copies into shared memory: measuring them, and choosing their layouts."""
