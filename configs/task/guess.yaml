# @package _global_
# Find a number from 1 to 7 in three guesses, with the hints "Higher" and "Lower". A win is worth 1.
task: guess
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:guess
  eval: builtin:guess-eval
  shuffle: false  # Then a step has each secret once, and does not favour one number by chance.
env:
  path: rlhf.tasks.guess:Guess
  max_tokens: 64
rollout:
  prompts_per_step: 7
  group_size: 4
  max_new_tokens: 2
algo:
  kl:
    coef: 0
  loss:
    entropy_coef: 0.02  # Keeps it trying other openings than its first lucky one.
train:
  steps: 40
  lr: 1.5e-5
eval:
  samples: 2
