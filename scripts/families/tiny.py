"""A tiny random model of any family: its default config with every size cut down."""

from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig

from rlhf.models.loading.source import quiet_transformers
from scripts.families.sizes import REQUIRED, SIZES, SPECIAL, VOCABULARY, Settings
from scripts.shapes import byte_tokenizer

MOST_WEIGHTS = 20_000_000
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


def write_tiny_model(family: str, folder: Path) -> torch.nn.Module:
    default = transformers.CONFIG_MAPPING[family](**REQUIRED.get(family, {}))
    config = type(default).from_dict(_shrunk(default, family))
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config:
        auto = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING:
        auto = transformers.AutoModelForTextToWaveform
    with quiet_transformers():
        with torch.device("meta"):
            weights = auto.from_config(config).num_parameters()
        if weights > MOST_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32).eval()
        model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def _shrunk(config: PreTrainedConfig, family: str) -> Settings:
    settings = config.to_dict()
    for name, value in settings.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            settings[name] = _shrunk(part, part.model_type)
        elif name in SIZES and type(value) is int and value:
            settings[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            is_text_token = name.startswith(("bos", "eos", "pad", "decoder_start"))
            settings[name] = 0 if is_text_token else VOCABULARY  # A random model would write one in its vocabulary.
    if "per_layer_config" in settings:
        settings["per_layer_config"] = {}
    if "initializer_range" in settings:  # So that every token's context matters, and a leak shows.
        settings["initializer_range"] = 0.1
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    return _with_few_layers(settings) | SPECIAL.get(family, {})


def _with_few_layers(settings: Settings) -> Settings:
    """One layer of each kind, and at least two."""
    depths = {name: settings[name] for name in DEPTHS if type(settings.get(name)) is int}
    depth = max(depths.values(), default=0)
    by_layer = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth > 0}
    first_of_each_kind: dict[str, int] = {}
    for layer in range(depth):
        first_of_each_kind.setdefault(repr([values[layer] for values in by_layer.values()]), layer)
    kept = list(first_of_each_kind.values())[:4]
    kept = kept * 2 if len(kept) == 1 else kept
    shortened = {name: [values[layer] for layer in kept] for name, values in by_layer.items()}
    return settings | dict.fromkeys(depths, len(kept)) | shortened
