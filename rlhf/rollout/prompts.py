"""A run's prompts, as its model's tokenizer and context allow them."""

from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlhf.config.data import DataConfig
from rlhf.config.schema import ModelConfig
from rlhf.data.prompts import PromptData, PromptSet, load_prompts
from rlhf.errors import UserError
from rlhf.models.loading import Source, context_length, load_tokenizer
from rlhf.models.packing import max_packable_length

NO_LIMIT = 2**20  # For a model that names no context length.


@dataclass(frozen=True)
class Prompts:
    tokenizer: PreTrainedTokenizerBase
    data: PromptData
    max_prompt_tokens: int
    max_new_tokens: int

    @property
    def training(self) -> PromptSet:
        assert self.data.train is not None  # Only `rlhf eval` can do without.
        return self.data.train

    def max_length(self, model_config: PreTrainedConfig) -> int:
        """A bound on a prompt with its completion. It is exact if the model's limits make that worth finding out."""
        bound = self.max_prompt_tokens + self.max_new_tokens
        limits = (max_packable_length(model_config), context_length(model_config))
        if any(limit and limit < bound for limit in limits):
            return self._longest_prompt + self.max_new_tokens
        return bound

    @cached_property
    def _longest_prompt(self) -> int:
        return self.data.longest()


def read_prompts(model: ModelConfig, data: DataConfig, max_new_tokens: int, seed: int, rows: object = None) -> Prompts:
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
