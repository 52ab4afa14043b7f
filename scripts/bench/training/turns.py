"""Counts the work of one training step as episodes get more turns, beside the least that their tokens need.

python -m scripts.bench.training.turns

The model is small and random, because the counts do not depend on its size. They are taken on a CPU.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rlhf
from rlhf.training.rl.loop import PolicyTraining
from scripts.markdown import markdown_table
from tests.support.tiny import save_tiny, tiny_config

TURNS = (4, 40)
PASSES = 3
"""Forward: the sampler's, the reference's and the policy's."""
SYSTEM_PROMPT = "Think before you act. " * 20


class Endless:
    def reset(self, seed: int) -> str:
        return f"Start from {seed:010}."

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "That was not it. Try another way.", sum(action.encode()) % 7, False, False, {}


class Work(TorchDispatchMode):
    """Tokens that enter the model, pairs of a query and a key in its forward passes, and calls of Python functions."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket is torch.ops.aten.embedding:
            self.counts["tokens"] += args[1].numel()
        elif operator.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            query, key = args[:2]
            is_causal = args[4] if len(args) > 4 else kwargs.get("is_causal")
            keys = (key.shape[-2] + 1) / 2 if is_causal else key.shape[-2]
            self.counts["pairs"] += query.shape[:-1].numel() * keys
        return operator(*args, **kwargs)

    def count_call(self, _frame: object, event: str, _argument: object) -> None:
        self.counts["calls"] += event == "call"


def needed(records: list[dict[str, Any]]) -> tuple[int, int]:
    """The tokens of one pass, with each shared prefix once, and the pairs that they make with all before them."""
    nodes: dict[tuple[int, int], int] = {}  # A tree of tokens: (parent, token) to node.
    pairs = 0
    for record in records:
        node = -1
        for position, token in enumerate([*record["prompt_ids"], *record["completion_ids"][:-1]], 1):
            pairs += 0 if (node, token) in nodes else position
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes), pairs


def measure(model: str, turns: int) -> tuple[Counter[str], list[dict[str, Any]]]:
    work, step = Work(), PolicyTraining.step

    def counted_step(*arguments: Any) -> Any:
        sys.setprofile(work.count_call)
        try:
            with work:
                return step(*arguments)
        finally:
            sys.setprofile(None)

    with tempfile.TemporaryDirectory() as folder, patch.object(PolicyTraining, "step", counted_step):
        config = {
            "model.name": model,
            "data.system_prompt": SYSTEM_PROMPT,
            "env.max_turns": turns,
            "rollout.prompts_per_step": 2,
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 24,
            "train.steps": 1,
            "train.device": "cpu",
            "checkpoint.every": 0,
            "log.tokens": True,
            "log.wandb.mode": "disabled",
            "run.dir": folder,
        }
        rlhf.train(config, env=Endless)
        with Path(folder, "rollouts/step-000001.jsonl").open(encoding="utf-8") as lines:
            return work.counts, [json.loads(line) for line in lines]


def main() -> None:
    config = tiny_config()
    heads = config.num_hidden_layers * config.num_attention_heads
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, chat=True, max_position_embeddings=8192)
        for turns in TURNS:
            counts, records = measure(model, turns)
            tokens, pairs = needed(records)
            ratios = (counts["tokens"] / (PASSES * tokens), counts["pairs"] / (PASSES * heads * pairs))
            rows.append([str(turns), str(tokens), *(f"{one:.2f}" for one in ratios), f"{counts['calls'] / tokens:.0f}"])
    print(markdown_table(["turns", "tokens", "fed / needed", "attention / needed", "Python calls a token"], rows))


if __name__ == "__main__":
    main()
