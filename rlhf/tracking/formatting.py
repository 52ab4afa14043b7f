"""How metrics, numbers and prompts are worded for people, the same in the terminal and in the report."""

import math
from typing import Any

NAMES = {
    "reward/mean": "reward",
    "kl/mean": "KL",
    "kl/coef": "KL coefficient",
    "policy/grad_norm": "grad norm",
    "policy/entropy": "entropy",
    "policy/clip_fraction": "clip fraction",
    "completion/length": "length",
    "completion/truncated": "cut at the limit",
    "batch/equal_groups": "groups with equal scores",
    "critic/explained_variance": "critic's explained variance",
    "train/loss": "loss",
    "train/accuracy": "accuracy",
    "train/grad_norm": "grad norm",
    "time/step": "seconds per step",
    "speed/sampled_tokens_per_second": "sampled tokens per second",
    "speed/trained_tokens_per_second": "trained tokens per second",
}

# An on-policy loss is near 0 by construction and says nothing, so reinforcement learning does not lead with it.
HEADLINES = {
    "train": ("reward/mean", "kl/mean", "policy/grad_norm", "completion/length"),
    "sft": ("train/loss", "train/grad_norm"),
    "rm": ("train/loss", "train/accuracy", "train/grad_norm"),
}
HELD_OUT_HEADLINES = {
    "train": ("eval/reward/mean",),
    "sft": ("eval/loss",),
    "rm": ("eval/accuracy", "eval/loss"),
}


def metric_name(key: str) -> str:
    if key.startswith("eval/"):
        return "held-out " + metric_name(key.removeprefix("eval/"))
    return NAMES.get(key, key)


def number(value: Any) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    size = abs(value)
    if size >= 1e6 or 0 < size < 1e-3:
        return f"{value:.1e}"
    return f"{value:.{3 if size < 10 else 1 if size < 1000 else 0}f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)


def shorten(text: str, limit: int) -> str:
    """`text` without its middle if it is longer than `limit`: a question and an answer both come at the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit // 2 * 2} characters ...] {text[-(limit // 2) :]}"
