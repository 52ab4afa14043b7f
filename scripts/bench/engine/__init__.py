"""Benchmarks of the engine and the kernels."""
