"""Several processes as one run: their launch, their collectives, models spread over them, and their failures."""
