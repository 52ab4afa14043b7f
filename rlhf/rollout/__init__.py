"""From prompts to scored groups of episodes. `RolloutWorker`, in worker.py, is the way in."""
