model.name: runs/warm-up/model
data:
  train: questions.csv
  holdout: 4
env:
  tools: [shop.py]
  max_turns: 3
  max_tokens: 160
reward: math  # 1 if the last turn ends in the right number.
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 40
train:
  steps: 6
  lr: 1e-5
eval.samples: 4
run.dir: runs/tools
