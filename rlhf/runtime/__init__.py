"""The device, the processes, the optimiser step and signals."""
