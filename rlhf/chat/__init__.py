"""Chat formats: one normal form for messages, and `Renderer`, which takes them to a model's tokens and back."""
