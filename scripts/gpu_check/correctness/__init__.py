"""The checks that the GPU path computes what the plain one does, and that runs on it learn."""
