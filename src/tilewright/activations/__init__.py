"""Snake as a pass of its own, for where no convolution comes before it."""
