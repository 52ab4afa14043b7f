"""vLLM as a sampler. Start at `sampler.py`, which drives either backend: `colocated.py` or `server.py`."""
