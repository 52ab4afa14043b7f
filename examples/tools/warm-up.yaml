model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data.train: demonstrations.jsonl
train:
  epochs: 4
  batch_size: 2
  lr: 1e-4
run.dir: runs/warm-up
