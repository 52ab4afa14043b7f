"""The decoding kernels for a CPU. Numba compiles them at their first use, with no C compiler, and keeps the result."""
