task: sentiment
train.steps: 15
compare:
  seeds: 3
  algos: [grpo]
  arms:
    best_of_group:  # GRPO's settings, apart from the keys here.
      algo.estimator.path: best_of_group.py:estimate
run.dir: runs/study
