# @package _global_
# GRPO that learns more from each sampled token. See docs/results/efficiency.md.
algo:
  name: efficient
  estimator: {name: grpo, needs_critic: false, needs_groups: true}
  kl: {placement: loss}
  whiten: false
train:
  epochs: 2
  betas: [0.5, 0.99]
