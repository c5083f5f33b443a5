"""Benchmarks: workloads, peers, timing, tables and charts."""
