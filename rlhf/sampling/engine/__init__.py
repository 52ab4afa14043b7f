"""The built-in sampler: continuous batching over a paged cache. Start at `engine.py`."""
