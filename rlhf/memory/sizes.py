"""The sizes of a model that decide its memory, read without loading a weight."""

from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.backbone import Backbone, count_weights
from rlhf.models.loading.multimodal import as_text_model, is_multimodal, language_model_class
from rlhf.models.loading.source import Source, is_classifier, quiet_transformers
from rlhf.models.packed.fast_path import ATTENTION_LAYERS, RECURRENT_LAYERS
from rlhf.models.packed.hybrids import state_size
from rlhf.models.peft.lora import is_target
from rlhf.models.peft.quantization import quantizable_layers


@dataclass(frozen=True)
class ModelSizes:
    """Counts of values, not bytes."""

    weights: int
    layers: int
    layer_weights: int
    linear: dict[str, int]
    """Inputs plus outputs of each linear layer in the body: its adapter's weights for each unit of rank."""
    quantizable: int
    """The weights that `model.quantize` holds in fewer bits."""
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
    attention_layers: int
    convolved: int
    """The channels of a hybrid model's convolutions, in all its layers."""
    state: int
    """One sequence's, in all of a hybrid model's recurrent layers."""
    vocabulary: int
    """0 for a model without a language-model head."""

    @classmethod
    def of(cls, source: Source, *, scorer: bool = False) -> "ModelSizes":
        config = source.config()
        can_generate = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
        has_body_only = scorer and (is_classifier(config) or not can_generate)
        auto = transformers.AutoModelForSequenceClassification if has_body_only else language_model_class(config)
        with quiet_transformers(), torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=source.trust_remote_code)
        model = as_text_model(model)

        backbone = Backbone(model)
        config = backbone.text_config
        layers = backbone.layers() or [model.base_model]
        vocabulary = 0 if scorer else config.vocab_size
        layer_types = getattr(config, "layer_types", None) or ()
        parts = [module for layer in layers for module in layer.modules()]
        if getattr(config, "is_heterogeneous", False):  # The first layer's widths then stand for all.
            config = config.per_layer_config[0]
        hidden = config.hidden_size
        heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        mlp_width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        if not isinstance(mlp_width, int):
            mlp_width = 4 * hidden
        experts_per_token = getattr(config, "num_experts_per_tok", 0) or 1
        modules = model.base_model.named_modules()
        linear = {name: module for name, module in modules if isinstance(module, nn.Linear | Conv1D)}
        return cls(
            weights=count_weights(model.base_model if scorer else model),
            layers=len(layers),
            layer_weights=max(map(count_weights, layers)),
            linear={name: sum(layer.get_parameter("weight").shape) for name, layer in linear.items()},
            quantizable=sum(linear[name].get_parameter("weight").numel() for name in quantizable_layers(model)),
            hidden=hidden,
            inner=mlp_width * experts_per_token,
            is_gated=any("gate" in name for name, _ in layers[0].named_parameters()),
            has_mlp_modules=bool(backbone.mlps()),
            norms=sum("Norm" in type(module).__name__ for module in layers[0].modules()),
            query=heads * head_dim,
            key_value=2 * kv_heads * head_dim,
            attention_layers=len(layers) - sum(kind in RECURRENT_LAYERS - ATTENTION_LAYERS for kind in layer_types),
            convolved=sum(module.in_channels for module in parts if isinstance(module, nn.Conv1d)),
            state=sum(map(state_size, parts)),
            vocabulary=vocabulary,
        )

    def adapter_weights(self, rank: int, targets: list[str] | None) -> int:
        return rank * sum(size for name, size in self.linear.items() if is_target(name, targets))
