"""The schedule for many sequences and heads: one CTA prepares and scans, and operands stay in shared memory."""
