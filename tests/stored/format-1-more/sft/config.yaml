seed: 0
run:
  dir: sft
model:
  name: start
  revision: null
  trust_remote_code: false
  chat_template: null
  chat_template_kwargs: {}
  lora:
    rank: 0
    alpha: null
    targets: null
  fast_path: true
  compile: false
train:
  micro_batch_tokens: null
  precision: auto
  sharding: auto
  offload_frozen: false
  steps: 5
  max_time: null
  lr: 0.01
  schedule: linear
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  epochs: 1
  optimizer: adamw
  activation_checkpointing: false
  check_memory: true
  batch_size: 2
eval:
  every: 2
  max_prompts: 256
checkpoint:
  every: 2
  minutes: 30.0
  keep: 2
log:
  wandb:
    mode: disabled
    project: rlhf
    name: null
    group: null
data:
  train: chats.jsonl
  eval: null
  weights: null
  config: null
  split: null
  eval_split: null
  holdout: 2
  shuffle: true
  prompt_column: null
  prompt_template: null
  system_prompt: null
  chat: auto
  max_tokens: null
  completion_column: null
  messages_column: null
