# @package _global_
# The teacher keeps the text in check, and a KL penalty would hold the student back from it.
algo:
  kl:
    coef: 0.0
