model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data.train: demonstrations.jsonl
train:
  epochs: 3
  batch_size: 4
  lr: 5e-5
run.dir: runs/sft
