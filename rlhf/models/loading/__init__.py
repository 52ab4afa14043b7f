"""From a hub id or a folder to a transformers model and its tokenizer."""
