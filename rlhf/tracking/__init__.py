"""What a run shows and records: the console, warnings, wandb and other trackers, and the report."""
