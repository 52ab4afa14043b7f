"""The experiment on long episodes: a tiny model tosses a coin for each token, and is paid for heads at the end."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from rlhf.runs.folder import RunFolder
from tests.support.tiny import tiny_model, tiny_tokenizer

from .commands import Command, measure_gradients, warm_up_critic

HEADS, TAILS = "H", "T"
ARMS = (
    "compare.algos=[ppo,rloo,reinforce_pp]",
    "compare.arms.ppo.algo.estimator.lam=0.95",
    "compare.arms.ppo_lam_1.algo=ppo",
    # RLOO without the leaving out.
    "compare.arms.group_mean.algo=grpo",
    "compare.arms.group_mean.algo.estimator.normalize=false",
)


def surplus_of_heads(completions: list[str]) -> list[float]:
    """Scaled so that its deviation is near 1 at every length."""
    return [(text.count(HEADS) - text.count(TAILS)) / math.sqrt(len(text)) for text in completions]


def save_tosser(folder: Path) -> None:
    """Phi's head has a bias, which rules out every other token."""
    model, tokenizer = tiny_model("phi", initializer_range=0.02), tiny_tokenizer()
    with torch.no_grad():
        model.lm_head.bias.fill_(-30)
        model.lm_head.bias[tokenizer.convert_tokens_to_ids([HEADS, TAILS])] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@dataclass(frozen=True)
class Coins:
    lengths: tuple[int, ...] = (8, 32, 128)
    critic_steps: int = 200
    batches: int = 128

    def training(self, folder: Path) -> list[Command]:
        """Also writes the model and the prompts that the commands read."""
        save_tosser(folder / "model")
        (folder / "prompts.txt").write_text("Toss.\nFlip.\nThrow.\nSpin.\n")
        keys = [
            f"model.name={folder / 'model'}",
            f"data.train={folder / 'prompts.txt'}",
            f"reward.heads.path={__name__}:surplus_of_heads",
            "reward.heads.in_process=true",
            "rollout.prompts_per_step=4",
            "rollout.group_size=8",
            "algo.kl.coef=0",
            "critic.lr=3e-3",
            "train.schedule=linear",
        ]
        return [
            warm_up_critic([*keys, f"rollout.max_new_tokens={length}"], self.critic_steps, folder / f"critic-{length}")
            for length in self.lengths
        ]

    def measuring(self, folder: Path) -> dict[Path, Command]:
        """By the folder that each writes."""
        commands = {}
        for length in self.lengths:
            output = folder / f"{length}-tosses"
            checkpoint = RunFolder(folder / f"critic-{length}").checkpoint(self.critic_steps)
            commands[output] = measure_gradients(checkpoint, [*ARMS, f"gradients.batches={self.batches}"], output)
        return commands
