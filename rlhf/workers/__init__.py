"""Runs users' code under a time limit: reward functions, tools and environments alike.

`process`, `thread` and `pool` are the trainer's side. `serving`, `calls` and `guard` run in the worker processes,
which start quickly only while they import neither torch nor the config's schema.
"""
