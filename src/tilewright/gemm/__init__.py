"""Linear layers: plain or quantised weights, with a fused epilogue."""
