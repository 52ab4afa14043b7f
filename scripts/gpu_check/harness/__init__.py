"""Runs each check in a process of its own, and keeps what it found."""
