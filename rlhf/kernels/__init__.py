"""The arithmetic that has to be fast, in plain torch and, under `triton/`, for a GPU. It knows no model."""
