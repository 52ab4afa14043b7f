"""Benchmarks of the parts of a training step, and of its memory."""
