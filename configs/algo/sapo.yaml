# @package _global_
# SAPO (arXiv:2511.20347): GRPO with a soft gate in place of the clip.
algo:
  name: sapo
  estimator: {name: grpo, needs_critic: false, needs_groups: true}
  kl: {placement: loss, coef: 0.0}
  loss: {name: sapo, aggregation: sequence_mean}
  whiten: false
