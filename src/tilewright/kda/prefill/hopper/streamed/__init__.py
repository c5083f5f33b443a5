"""The schedule for few long sequences: many CTAs prepare, and pass operands through L2 to the scan."""
