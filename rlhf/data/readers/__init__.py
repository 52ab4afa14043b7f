"""From a file, a folder, a hub id or a generator to a `Table`. `sources.py` chooses the reader."""
