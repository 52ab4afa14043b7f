"""The shapes of real models, the least that a step of each has to read and compute, and a tokenizer for them."""

import string
from dataclasses import dataclass
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTHS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def shape(model_type: str, *widths: int, **settings: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(WIDTHS, widths, strict=False)), **settings}


# Qwen2.5-0.5B, Qwen3-1.7B and Qwen3-8B.
QWEN = {
    "0.5B": shape("qwen2", 896, 4864, 24, 14, 2, vocab_size=151936, tie_word_embeddings=True),
    "1.7B": shape("qwen3", 2048, 6144, 28, 16, 8, vocab_size=151936, head_dim=128, tie_word_embeddings=True),
    "8B": shape("qwen3", 4096, 12288, 36, 32, 8, vocab_size=151936, head_dim=128),
}


@dataclass(frozen=True)
class Floor:
    """For a model with gated MLPs, in 16 bits. Counts are of values."""

    body: int
    head: int
    vocabulary: int
    cached_per_token: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Floor":
        config = transformers.AutoConfig.for_model(**settings)
        hidden, layers = config.hidden_size, config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        query, key = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        body = layers * hidden * (2 * query + 2 * key + 3 * config.intermediate_size)
        return cls(body, hidden * config.vocab_size, config.vocab_size, 2 * layers * key)

    def decode_bytes(self, rows: int, cached_tokens: float) -> float:
        """The weights, the cached tokens with shared ones counted once, and the float32 logits, each read once."""
        return 2 * (self.body + self.head + cached_tokens * self.cached_per_token) + 4 * rows * self.vocabulary

    def forward_flop(self, prompt_tokens: float, completion_tokens: float) -> float:
        """Attention is left out, and the head runs on completions only."""
        return 2 * (self.body * (prompt_tokens + completion_tokens) + self.head * completion_tokens)


def byte_tokenizer() -> transformers.PreTrainedTokenizerBase:
    """A model's further tokens decode to nothing, which no check minds."""
    others = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(string.ascii_lowercase))
    symbols = ["<|endoftext|>", *string.ascii_lowercase, *others]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=symbols[0])
