"""Samplers: the engine, vLLM and the plain one. `base.py` says what all answer, and `selection.py` picks one."""
