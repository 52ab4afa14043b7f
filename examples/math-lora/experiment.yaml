model.name: HuggingFaceTB/SmolLM2-135M-Instruct
model.lora.rank: 16
data:
  train: problems.csv
  holdout: 4
  prompt_template: '{prompt} Answer in one sentence.'
reward:
  math:
    require_stop: true  # A right number in a reply that was cut off earns nothing.
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 48
train:
  steps: 20
  lr: 1e-4
eval.samples: 4
run.dir: runs/math
