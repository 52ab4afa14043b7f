model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pairs.jsonl
  holdout: 4
dpo:
  beta: 0.1
  sft_coef: 0.2  # Keeps the chosen answers likely while the rejected ones are pushed down.
train:
  epochs: 3
  batch_size: 4
  lr: 1e-5
run.dir: runs/dpo
