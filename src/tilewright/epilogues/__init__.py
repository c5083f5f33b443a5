"""Epilogues: pointwise functions that are traced once, and then run inside any kernel."""
