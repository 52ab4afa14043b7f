"""The driver that runs any training, and the objectives that it runs: reinforcement learning, `sft` and `rm`."""
