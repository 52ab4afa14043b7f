"""Teaches a model to answer in about ten words."""

import rlhf

TOPICS = ["rain", "a bicycle", "the sea", "bread", "a library", "winter", "a cat", "music", "a bridge", "tea"]
PROMPTS = [f"Describe {topic}." for topic in TOPICS]
CONFIG = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rollout.prompts_per_step": 4,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 40,
    "train.steps": 20,
    "train.lr": 1e-5,
    "run.dir": "runs/ten-words",
}


def ten_words(completions: list[str]) -> list[float]:
    return [-abs(len(text.split()) - 10) / 10 for text in completions]


def stop_when_close(step: int, metrics: dict[str, float]) -> bool:
    return metrics["reward/mean"] > -0.2


rlhf.tune_process()
run = rlhf.train(CONFIG, data=PROMPTS, rewards=ten_words, callbacks=stop_when_close)
print(f"Reward at the last step: {run.metrics[-1]['reward/mean']:.2f}")

# The result is an ordinary transformers model.
messages = [{"role": "user", "content": "Describe a garden."}]
inputs = run.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = run.model.generate(**inputs.to(run.model.device), max_new_tokens=40)
print(run.tokenizer.decode(output[0], skip_special_tokens=True))
