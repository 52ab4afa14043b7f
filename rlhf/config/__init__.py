"""The keys of every command, and how presets, files and overrides become a checked config.

presets.py, files.py and overrides.py each read one source into a layer (layers.py). load.py stacks the layers, and
interpolation.py resolves their `${...}`. validation.py checks each value against its key's type in schema/, and
checks.py checks the keys against each other.
"""
