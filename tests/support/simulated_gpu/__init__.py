"""A CUDA GPU that is simulated on the CPU, so that whole runs can take the CUDA path in tests.

    python -m tests.support.simulated_gpu --card a100 rlhf train ...

Tensors are ordinary torch tensors on `cuda:N`, so autocast, autograd's device threads and every `is_cuda` branch are
the real ones. Their memory is the host's, and each operator runs the CPU's kernel.

It refuses what a GPU refuses: mixed devices, a wait inside a graph, a CPU tensor in an NCCL group, and more memory than
the card has. It cannot show races between streams, real capture, real NCCL, fragmentation or speed.

It leans on torch's internals, and needs g++. `install.py` lists its parts.
"""
