# @package _global_
# On-policy distillation (GKD, arXiv:2306.13649): teacher.name rates each token. Any reward acts as in GRPO.
algo:
  name: distill
  estimator: {name: grpo, needs_critic: false, needs_groups: true}
  kl: {placement: loss, coef: 0.0}
  distill: {coef: 1.0}
  whiten: false
