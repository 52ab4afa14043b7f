"""The models, data and runs that the checks share, all made on the spot."""

import json
import random
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
import transformers

from rlhf.commands import train as command
from rlhf.config.build import build
from rlhf.config.checks import resolve
from rlhf.config.files import read_file
from rlhf.config.layers import merge, to_layer
from rlhf.config.schema import TrainConfig
from rlhf.models.loading import quiet_transformers
from rlhf.runs.result import Run
from rlhf.types import Callback
from scripts.shapes import QWEN, byte_tokenizer, shape

RECIPES = Path(__file__).parents[2] / "configs" / "algo"
LETTERS = 32  # A vocabulary that holds the prompts, and little else.

# Gemma 3 270M has sliding windows and wide heads. A random model cannot find a reward among 150,000 tokens in a few
# steps, so the one that has to learn is four of Qwen's layers over a few letters.
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_WIDE_HEADS = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
REAL_SHAPES = {
    **QWEN,
    "gemma3": shape("gemma3_text", 640, 2048, 18, 4, 1, vocab_size=262144, head_dim=256, sliding_window=512),
    "gemma4": shape("gemma4_text", 640, 2048, 2, 8, 1, vocab_size=4096, **_WIDE_HEADS),
    "gpt2": shape("gpt2"),
    "hybrid": shape("qwen3_5_text", 1024, 3584, 4, 8, 2, vocab_size=4096, linear_num_value_heads=16),
    "moe": shape("qwen3_moe", 512, 1024, 2, 8, 2, vocab_size=4096, moe_intermediate_size=256, **_EXPERTS),
    "learner": shape("qwen2", 896, 4864, 4, 14, 2, vocab_size=LETTERS),
}
_SMALL = {"vocab_size": LETTERS, "initializer_range": 0.15}
_SMALL_STATES = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "full_attention_interval": 2}
TINY_SHAPES = {
    **dict.fromkeys(QWEN, shape("qwen2", 32, 48, 2, 4, 2, tie_word_embeddings=True, **_SMALL)),
    "gemma3": shape("gemma3_text", 32, 48, 2, 4, 1, head_dim=16, sliding_window=24, **_SMALL),
    "gemma4": shape("gemma4_text", 32, 48, 2, 4, 1, head_dim=16, global_head_dim=32, **_WIDE_HEADS, **_SMALL),
    "gpt2": shape("gpt2", n_embd=32, n_layer=2, n_head=4, **_SMALL),
    "hybrid": shape("qwen3_5_text", 32, 48, 2, 4, 2, head_dim=16, **_SMALL_STATES, **_SMALL),
    "moe": shape("qwen3_moe", 32, 48, 2, 4, 2, moe_intermediate_size=16, **_EXPERTS, **_SMALL),
    "learner": shape("qwen2", 32, 48, 1, 4, 2, **_SMALL),
}


class Failure(Exception):
    """A check's own verdict, which needs no traceback."""


def require(conditions: dict[str, bool], figures: str) -> str:
    """Raises with the name of every condition that is false. Otherwise returns the figures."""
    if unmet := [name for name, holds in conditions.items() if not holds]:
        raise Failure(f"expected {'; '.join(unmet)}. Found: {figures}")
    return figures


def wanted_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of tokens whose id leaves 1 when divided by 4."""
    return [sum(token % 4 == 1 for token in ids) / len(ids) for ids in completion_ids]


@dataclass(frozen=True)
class Workshop:
    folder: Path
    tiny: bool
    step_seconds: dict[str, float] = field(default_factory=dict)
    """By workload, for the comparison with TRL."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.tiny else "cuda")

    def settings(self, shape: str) -> dict[str, Any]:
        return (TINY_SHAPES if self.tiny else REAL_SHAPES)[shape]

    def model(self, shape: str, *, scorer: bool = False) -> str:
        """The folder of a model of this shape, written when it is first asked for."""
        folder = self.folder / (f"{shape}-scorer" if scorer else shape)
        if not (folder / "tokenizer_config.json").exists():
            settings = self.settings(shape) | ({"num_labels": 1} if scorer else {})
            config = transformers.AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=0, pad_token_id=None)
            auto = transformers.AutoModelForSequenceClassification if scorer else transformers.AutoModelForCausalLM
            torch.manual_seed(0)
            with quiet_transformers():
                with self.device:
                    model = auto.from_config(config, dtype=torch.bfloat16)
                model.save_pretrained(folder)
            byte_tokenizer().save_pretrained(folder)
        return str(folder)

    def config(self, shape: str, settings: dict[str, Any], algo: str = "grpo") -> TrainConfig:
        """`settings` has dotted keys. The recipe's YAML is read directly, since Hydra may not be installed."""
        own = {
            "model.name": self.model(shape),
            "data.chat": False,
            "reward.wanted": {"type": "function", "in_process": True},
            "train.precision": "bf16",
            "checkpoint.every": 0,
            "log.wandb.mode": "disabled",
            "run.dir": str(Path(mkdtemp(dir=self.folder)) / "run"),
        }
        layers = (read_file(TrainConfig, RECIPES / f"{algo}.yaml"), to_layer(TrainConfig, own | settings))
        return resolve(build(TrainConfig, merge(*layers)))


def train(config: TrainConfig, rows: list[str], callbacks: Sequence[Callback] = ()) -> Run:
    return command.train(config, rows=rows, functions={"wanted": wanted_tokens}, callbacks=callbacks)


def peak_gb(run: Run) -> float:
    return json.loads((run.folder / "summary.json").read_text())["peak_memory_gb"]


def random_prompts(count: int, longest: int) -> list[str]:
    """A letter is a token. Lengths run from half of `longest` up to it."""
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(longest // 2, longest))) for _ in range(count)]
