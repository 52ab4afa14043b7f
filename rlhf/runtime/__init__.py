"""Where and how a run computes: the device, the precision, the optimiser step, the processes and signals."""
