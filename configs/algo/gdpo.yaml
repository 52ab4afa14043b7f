# @package _global_
# GDPO (arXiv:2601.05242): each reward source is standardised in its group, and their sum across the batch.
algo:
  name: gdpo
  # Where the sources cancel, a smaller eps would scale their rounding errors up to whole advantages.
  estimator: {name: gdpo, needs_critic: false, needs_groups: true, eps: 1.0e-4}
  kl: {placement: loss}
  whiten: false
