"""The schedule for many sequences and heads: a CTA prepares and scans in its own shared memory."""
