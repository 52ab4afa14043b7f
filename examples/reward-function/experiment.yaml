model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: prompts.csv
  holdout: 4
  system_prompt: Answer in one sentence.
reward:
  on_topic:
    path: reward.py:on_topic
  brief:
    path: reward.py:brief
    weight: 0.5
    kwargs: {max_words: 12}
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 48
score.truncation_penalty: 0.5  # Or an answer that is cut off would count as a whole one.
train:
  steps: 12
  lr: 1e-5
eval.samples: 4
run.dir: runs/brief
