"""Scorecards, intervals, studies and warnings: numbers in, numbers out."""
