"""The steps from a config to prompts and models that the stages share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from rlhf.config.data import DataConfig
from rlhf.config.schema import ModelConfig, StageConfig
from rlhf.data.prompts import PromptData, load_prompts
from rlhf.errors import UserError
from rlhf.models.activations import checkpoint_layers
from rlhf.models.backbone import Backbone
from rlhf.models.compiling import compile_layers
from rlhf.models.fast_path import steady_length
from rlhf.models.loading import Source, context_length, load_tokenizer
from rlhf.models.lora import add_lora
from rlhf.models.placement import settle
from rlhf.runtime.learner import Learner
from rlhf.runtime.runtime import Runtime

NO_LIMIT = 2**20  # For a model that names no context length.


@dataclass(frozen=True)
class Prompts:
    tokenizer: Any
    data: PromptData
    max_prompt_tokens: int
    max_new_tokens: int

    def max_length(self, model_config: Any) -> int:
        """A bound on a prompt with its completion. It is exact if the model's limits make that worth finding out."""
        bound = self.max_prompt_tokens + self.max_new_tokens
        limits = (steady_length(model_config), context_length(model_config))
        return self._longest_prompt + self.max_new_tokens if any(limit and limit < bound for limit in limits) else bound

    @cached_property
    def _longest_prompt(self) -> int:
        return max(
            len(side[index].ids) for side in (self.data.train, self.data.eval) if side for index in range(len(side))
        )


def read_prompts(model: ModelConfig, data: DataConfig, max_new_tokens: int, seed: int, rows: Any = None) -> Prompts:
    source = Source.of(model)
    context = context_length(source.config()) or NO_LIMIT
    if max_new_tokens >= context:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in a context of {context}. Lower it."
        )
    limit = min(data.max_prompt_tokens or context, context - max_new_tokens)
    tokenizer = load_tokenizer(source, model.chat_template)
    loaded = load_prompts(
        data, tokenizer, max_tokens=limit, seed=seed, template_kwargs=model.chat_template_kwargs, rows=rows
    )
    return Prompts(tokenizer, loaded, limit, max_new_tokens)


def weight_dtype(model: ModelConfig, runtime: Runtime) -> torch.dtype:
    """What to load a model in for training. Trained weights are float32: in bf16, small updates round to nothing."""
    return runtime.dtype if model.lora.rank else torch.float32


def make_trainable(backbone: Backbone, config: StageConfig, runtime: Runtime, max_length: int) -> None:
    """Adds LoRA if asked, and picks the model's path and precision."""
    if config.model.lora.rank:
        add_lora(backbone.model, config.model.lora, config.seed)
    settle(backbone, runtime, max_length, fast_path=config.model.fast_path)


def make_learner(
    backbone: Backbone, config: StageConfig, runtime: Runtime, *, lr: float, total_updates: int
) -> Learner:
    """Shards the model if asked, so any copy of it must be taken before."""
    # Compiled dropout draws other masks than the plain layer, so it could not be held to it.
    if runtime.compiles(config.model.compile) and not config.model.lora.dropout:
        compile_layers(backbone)
    if config.train.activation_checkpointing:
        checkpoint_layers(backbone.layers())
    elif runtime.recomputes_mlp:
        checkpoint_layers(backbone.mlps())
    return Learner(backbone, backbone.layers(), runtime, config.train, lr=lr, total_updates=total_updates)
