"""Every key, as a field of a dataclass: its type, its default without a task, and its meaning beneath it.

stages.py and inference.py put each command's config together from the sections in the other files. `--help` shows a
meaning's first sentence, and the manual all of it. After a change, run `python -m scripts.key_reference`.
"""
