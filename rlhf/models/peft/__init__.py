"""Training few weights: LoRA, its quantised base, and adapters as starting models."""
