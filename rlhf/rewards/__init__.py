"""Scores episodes. `manager` runs a run's reward sources, and combines what they say.

A built-in source is found by its type: `reward.variety` is the class `VarietyReward` in `variety.py`, a subclass of
`base.Reward`. Its keys are declared in `config/schema/rewards.py`.
"""
