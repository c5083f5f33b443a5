"""One-dimensional convolutions with fused epilogues."""
