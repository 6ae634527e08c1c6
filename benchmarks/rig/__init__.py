"""What the benchmarks share: processes, clients and result tables."""
