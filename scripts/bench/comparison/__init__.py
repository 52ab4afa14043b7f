"""Benchmarks beside TRL and transformers, on the same workloads."""
