# @package _global_
# Arithmetic that the model gets right only by calling a tool. A last reply counts if its last number is right.
task: calculator
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:calculator
  eval: builtin:calculator-eval
env:
  tools: [rlhf.tasks.calculator:calculator]
  max_turns: 2
  max_tokens: 160
reward:
  math:
    require_stop: true
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 48
algo:
  kl:
    coef: 0
train:
  steps: 12
  lr: 1.0e-5
eval:
  max_prompts: 64
