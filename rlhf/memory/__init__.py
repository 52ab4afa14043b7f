"""The estimate of a run's memory, and what to do about it."""
