"""The engine's own copy of a model's layers, which takes far fewer launches for a token."""
