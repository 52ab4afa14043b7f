"""Users' data: from a file's rows to the prompts, demonstrations and preferences that a run draws."""
