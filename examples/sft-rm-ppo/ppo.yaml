algo: ppo
algo.kl.coef: 0.05  # Keeps the model near the answers that the reward model knows.
model.name: runs/sft/model
reward.model.name: runs/rm/model
critic.name: runs/rm/model
data:
  train: prompts.jsonl
  holdout: 4
rollout:
  prompts_per_step: 4
  group_size: 2
  max_new_tokens: 40
train:
  steps: 10
  lr: 5e-6
run.dir: runs/ppo
