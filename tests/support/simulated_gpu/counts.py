"""What the device has been asked to do, so that a test can tell which path a run took."""

from collections import Counter

counts = Counter()
"""`captures` and `replays` of CUDA graphs, Triton's `launches`, `compilations` and `compiled_calls`."""
