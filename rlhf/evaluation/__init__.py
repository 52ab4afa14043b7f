"""Judging results: scorecards, confidence intervals, the ranking of studies and sweeps, and gradient noise."""
