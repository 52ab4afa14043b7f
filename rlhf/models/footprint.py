"""The sizes of a model that decide its memory, read without loading a weight."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.backbone import Backbone
from rlhf.models.loading import Source, quiet_transformers


@dataclass(frozen=True)
class Footprint:
    """Counts of values, not bytes."""

    weights: int
    layers: int
    layer_weights: int
    linear: dict[str, int]
    """Inputs plus outputs of each linear layer in the body: its adapter's weights for each unit of rank."""
    hidden: int
    inner: int
    """The width of the MLP that one token passes through."""
    is_gated: bool
    has_mlp_modules: bool
    norms: int
    """In one layer."""
    query: int
    key_value: int
    """A token's keys and values in one layer."""
    vocabulary: int
    """0 for a model without a language-model head."""

    @classmethod
    def of(cls, source: Source, *, scorer: bool = False) -> "Footprint":
        config = source.config()
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        has_body_only = scorer and (is_classifier or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        auto = transformers.AutoModelForSequenceClassification if has_body_only else transformers.AutoModelForCausalLM
        with quiet_transformers(), torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=source.trust_remote_code)
        return cls._measure(model, scorer)

    @classmethod
    def _measure(cls, model: Any, scorer: bool) -> "Footprint":
        config, layers = model.config.get_text_config(), Backbone(model).layers() or [model.base_model]
        vocabulary = 0 if scorer else config.vocab_size
        if getattr(config, "is_heterogeneous", False):  # The first layer's widths then stand for all.
            config = config.per_layer_config[0]
        hidden = config.hidden_size
        heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        linear = {name: m for name, m in model.base_model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
        return cls(
            weights=_count(model.base_model if scorer else model),
            layers=len(layers),
            layer_weights=max(map(_count, layers)),
            linear={name: sum(layer.get_parameter("weight").shape) for name, layer in linear.items()},
            hidden=hidden,
            inner=(inner if isinstance(inner, int) else 4 * hidden) * (getattr(config, "num_experts_per_tok", 0) or 1),
            is_gated=any("gate" in name for name, _ in layers[0].named_parameters()),
            has_mlp_modules=bool(Backbone(model).mlps()),
            norms=sum("Norm" in type(module).__name__ for module in layers[0].modules()),
            query=heads * head_dim,
            key_value=2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim,
            vocabulary=vocabulary,
        )

    def adapter_weights(self, rank: int, targets: list[str] | None) -> int:
        suffixes = tuple(f".{target}" for target in targets or ())
        return rank * sum(size for name, size in self.linear.items() if not suffixes or f".{name}".endswith(suffixes))


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
