"""Triton kernels. Each file does what the one of its name in `rlhf/kernels` does in plain torch, and is held to it."""
