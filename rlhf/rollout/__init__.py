"""Collects scored groups of completions for a list of prompts."""
