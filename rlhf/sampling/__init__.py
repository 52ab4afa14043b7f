"""Samplers: the engine, and the plain one that it is held to. `sampler.py` says what both answer."""
