"""Tiny random models and a tokenizer for them, made on the spot so that tests need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL_TOKENS = ["<|end|>", "<|bos|>", "<|user|>", "<|assistant|>", "<|system|>"]
END, BOS = 0, 1
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)


def tiny_tokenizer(chat=False):
    """One token for each byte, and no pad token."""
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", bos_token="<|bos|>")
    if chat:
        tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def tiny_config(model_type="llama", **settings):
    if model_type == "gpt2":
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
    else:
        shape = {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "max_position_embeddings": 256,
        }
    # Weights this large make every token's context matter, so a leak or a wrong position shows.
    common = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.2}
    ids = {"eos_token_id": END, "bos_token_id": BOS, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model_type, **(shape | common | ids | settings))


def tiny_model(model_type="llama", seed=0, auto_class=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(seed)
    config = tiny_config(model_type, **settings)
    # As the trainer loads such a model: in transformers 5.17 the default attention drops the cap.
    eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    return auto_class.from_config(config, **eager).eval()


def save_tiny(folder, model_type="llama", chat=False, **settings):
    """Writes a model and its tokenizer, and returns the folder as `model.name` takes it."""
    tiny_model(model_type, **settings).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return str(folder)


WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
"""Enough for Numba's kernels."""


def wide_model(model_type="llama", **settings):
    model = tiny_model(model_type, **WIDE | settings)
    for weight in model.parameters():  # A norm's weights of 1 would hide where they are applied.
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model
