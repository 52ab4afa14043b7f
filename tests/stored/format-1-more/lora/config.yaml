seed: 0
run:
  dir: lora
model:
  name: start
  revision: null
  trust_remote_code: false
  chat_template: null
  chat_template_kwargs: {}
  lora:
    rank: 2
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
  minibatches: 1
eval:
  every: 2
  max_prompts: 256
  temperature: null
  samples: 1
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
  tokens: true
task: null
data:
  train: problems.csv
  eval: null
  weights: null
  config: null
  split: null
  eval_split: null
  holdout: 2
  shuffle: true
  prompt_column: null
  answer_column: null
  prompt_template: null
  system_prompt: null
  max_prompt_tokens: null
  chat: auto
reward:
  mine:
    type: function
    weight: 1.0
    clip: null
    path: reward.py:checksum
    kwargs: {}
    input: auto
    timeout: 60.0
    in_process: true
score:
  clip: null
  truncated: score
  truncation_penalty: 0.0
  overlong_fraction: 0.0
  overlong_penalty: 1.0
rollout:
  max_new_tokens: 4
  top_p: 1.0
  top_k: null
  stop: []
  stop_ids: []
  cache_tokens: null
  cuda_graphs: true
  prompts_per_step: 2
  group_size: 3
  temperature: 1.0
  max_refills: 0
algo:
  name: ppo
  estimator:
    name: ppo
    path: null
    needs_critic: true
    needs_groups: false
    gamma: 1.0
    lam: 0.95
    eps: 1.0e-08
    std_correction: 1
    normalize: true
    kwargs: {}
  kl:
    coef: 0.01
    placement: token
    estimator: k3
    target: null
    horizon: 10000
  loss:
    aggregation: token_mean
    ratio: token
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    value_clip: 0.2
    entropy_coef: 0.0
  whiten: true
  whiten_std_correction: 1
  recompute_logprobs: false
critic:
  name: null
  lr: 0.01
  warmup_steps: 0
