"""Triton kernels. Each does what its twin in `rlhf/kernels` does in plain torch, and is held to it."""
