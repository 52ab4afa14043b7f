model.name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  path: lift.py:Lift
  kwargs: {floors: 4}
  max_turns: 3
  max_tokens: 160
data.holdout: 16  # With no data, this is the number of episodes in an evaluation.
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 6  # For each turn.
train:
  steps: 20
  lr: 1e-5
run.dir: runs/lift
