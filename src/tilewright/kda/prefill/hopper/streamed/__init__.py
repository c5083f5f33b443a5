"""The schedule for few long sequences: many CTAs prepare, and stream operands through L2 to those that scan."""
