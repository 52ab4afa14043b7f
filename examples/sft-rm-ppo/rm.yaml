model.name: runs/sft/model
data:
  train: pairs.jsonl
  holdout: 4
train:
  epochs: 3
  batch_size: 4
  lr: 2e-5
run.dir: runs/rm
