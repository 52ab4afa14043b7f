"""Models of real shapes with random weights, made on the spot."""

import gc
from typing import Any

import torch
import transformers

from rlhf.models.loading.source import quiet_transformers
from scripts.gpu_check.harness.context import CheckContext
from scripts.shapes import QWEN, byte_tokenizer, shape

LETTERS = 32  # A vocabulary that holds the prompts, and little else.
CONTEXT = 32768

# Gemma 3 270M has sliding windows and wide heads. A random model cannot find a reward among 150,000 tokens in a few
# steps, so the ones that have to learn have a few layers over a few letters.
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_WIDE_HEADS = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
_HYBRID = shape("qwen3_5_text", 1024, 3584, 4, 8, 2, vocab_size=4096, linear_num_value_heads=16)
_MOE = shape("qwen3_moe", 512, 1024, 2, 8, 2, vocab_size=4096, moe_intermediate_size=256, **_EXPERTS)
REAL_SHAPES = {
    **{name: settings | {"max_position_embeddings": CONTEXT} for name, settings in QWEN.items()},
    "gemma3": shape("gemma3_text", 640, 2048, 18, 4, 1, vocab_size=262144, head_dim=256, sliding_window=512),
    "gemma4": shape("gemma4_text", 640, 2048, 2, 8, 1, vocab_size=4096, **_WIDE_HEADS),
    "gpt2": shape("gpt2"),
    "hybrid": _HYBRID,
    "moe": _MOE,
    "learner": shape("qwen2", 896, 4864, 4, 14, 2, vocab_size=LETTERS),
    "adapted": shape("qwen2", 896, 4864, 4, 14, 2, vocab_size=4096),
    "hybrid-learner": _HYBRID | {"vocab_size": LETTERS},
    "moe-learner": _MOE | {"vocab_size": LETTERS},
}

_SMALL = {"vocab_size": LETTERS, "initializer_range": 0.15}
_SMALL_STATES = {
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "full_attention_interval": 2,
}
_TINY_HYBRID = shape("qwen3_5_text", 32, 48, 2, 2, 1, head_dim=16, **_SMALL_STATES, **_SMALL)
_TINY_MOE = shape("qwen3_moe", 32, 48, 1, 2, 1, moe_intermediate_size=16, **_EXPERTS, **_SMALL)
TINY_SHAPES = {
    **dict.fromkeys(QWEN, shape("qwen2", 32, 48, 1, 2, 1, tie_word_embeddings=True, **_SMALL)),
    "gemma3": shape("gemma3_text", 32, 48, 2, 2, 1, head_dim=16, sliding_window=16, **_SMALL),
    "gemma4": shape("gemma4_text", 32, 48, 2, 2, 1, head_dim=16, global_head_dim=32, **_WIDE_HEADS, **_SMALL),
    "gpt2": shape("gpt2", n_embd=32, n_layer=2, n_head=2, **_SMALL),
    "hybrid": _TINY_HYBRID,
    "moe": _TINY_MOE,
    "learner": shape("qwen2", 32, 48, 1, 2, 1, **_SMALL),
    # Rounding's noise in a share falls with the number of weights, and with their size beside an update.
    "adapted": shape("qwen2", 512, 256, 1, 2, 1, head_dim=64, vocab_size=256, initializer_range=0.003),
    "hybrid-learner": _TINY_HYBRID,
    "moe-learner": _TINY_MOE,
}


def settings_of(check: CheckContext, shape: str) -> dict[str, Any]:
    return (TINY_SHAPES if check.tiny else REAL_SHAPES)[shape]


def save_model(check: CheckContext, shape: str, *, mean_length: int | None = None, scorer: bool = False) -> str:
    """Returns the model's folder. With `mean_length`, its completions end at random, after about that many tokens."""
    folder = check.folder / (f"{shape}-scorer" if scorer else shape)
    settings = settings_of(check, shape) | ({"num_labels": 1} if scorer else {})
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=0, pad_token_id=None)
    auto = transformers.AutoModelForSequenceClassification if scorer else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with quiet_transformers():
        with torch.device("cuda"):
            model = auto.from_config(config, dtype=torch.bfloat16)
        if mean_length:  # A random model finds all tokens about as likely.
            model.generation_config.eos_token_id = list(range(0, config.vocab_size, mean_length))
        model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)

    del model
    gc.collect()
    torch.cuda.empty_cache()
    return str(folder)
