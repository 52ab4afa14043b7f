"""The trainer, which evaluates, saves and stops, and the objectives that it runs: RL, SFT, reward models and DPO."""
