"""What a run stores: its folder, logs, checkpoints and exported model."""
