"""A mixture of experts: the routing is sorted on the device, and each expert multiplies its own rows.

A *pair* is one token and one of its experts. Sorted by expert, the pairs are the *rows* of both products.
"""
