"""Reinforcement learning. Start with `PolicyTraining.step`, in loop.py."""
