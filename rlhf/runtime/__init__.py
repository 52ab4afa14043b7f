"""The device, the processes, the optimiser step, seeds and signals."""
