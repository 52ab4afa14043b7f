# @package _global_
# GRPO that skips the rows which have taught nothing. See docs/results/efficiency.md.
algo:
  name: efficient
  estimator: {name: grpo, needs_critic: false, needs_groups: true}
  kl: {placement: loss}
  whiten: false
curriculum:
  name: adaptive
