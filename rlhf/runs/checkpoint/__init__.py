"""Checkpoints: saving and restoring them, rebuilding a model from one, and forking a run at one."""
