"""Tiny random multimodal checkpoints, with a vision tower of one layer."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.tiny import VOCAB_SIZE, tiny_config, tiny_tokenizer

PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}}
_WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_VISION = _WIDTHS | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 4,
    "pad_token_id": 0,
}
_LLAMA4_VISION = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}

# By model type: the text model's type, its further settings, and the vision tower's.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"rope_parameters": _QWEN_ROPE}, _QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", {"rope_parameters": _QWEN_ROPE}, _QWEN_VISION | {"deepstack_visual_indexes": []}),
    "gemma3": ("gemma3_text", {}, _VISION),
    "gemma4": ("gemma4_text", _GEMMA4, _WIDTHS | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": ("mistral", {}, _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "llama4": ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 48}, _VISION | _LLAMA4_VISION),
    "smolvlm": ("llama", {}, _VISION),
}


def tiny_multimodal(model_type, seed=0, **settings):
    text_type, text_settings, vision = FAMILIES[model_type]
    text = tiny_config(text_type, **text_settings | settings).to_dict()
    tying = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision), **tying)
    torch.manual_seed(seed)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save_tiny_multimodal(folder, model_type, **settings):
    """Writes a model, its tokenizer and a processor's file, and returns the folder as `model.name` takes it."""
    tiny_multimodal(model_type, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(folder)
