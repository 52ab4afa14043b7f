"""The steps from a model's files to one that learns, which every objective takes."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from rlhf.config.schema.model import LoraConfig, ModelConfig
from rlhf.config.schema.stages import StageConfig
from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.models.compiling import compile_layers
from rlhf.models.layers import checkpoint_layers
from rlhf.models.loading.weights import weights_fingerprint
from rlhf.models.peft.lora import add_lora
from rlhf.models.peft.quantization import quantize
from rlhf.models.placement import prepare_model
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.out_of_memory import Checkpointing
from rlhf.runtime.runtime import Runtime


def weight_dtype(model: ModelConfig, runtime: Runtime) -> torch.dtype:
    """What to load a model in for training. Trained weights are float32: in bf16, small updates round to nothing."""
    return runtime.dtype if model.lora.rank else torch.float32


def make_trainable(
    backbone: Backbone,
    config: StageConfig,
    runtime: Runtime,
    max_length: int,
    add_adapter: Callable[[PreTrainedModel, LoraConfig, int], object] = add_lora,
) -> str:
    """Adds LoRA and quantises if asked, and picks the model's path and precision. Returns its first fingerprint."""
    model, fingerprint = config.model, weights_fingerprint(backbone.model)
    if model.lora.rank:
        add_adapter(backbone.model, model.lora, config.seed)
    if backbone.model.config.model_type == "reformer":
        raise UserError("model.name: a Reformer has no backward pass with its dropout off. Give another model.")
    if model.quantize:
        if runtime.sharded:
            raise UserError("model.quantize: a quantised base cannot be sharded. Use train.sharding=ddp.")
        quantize(backbone.model, model.quantize, runtime.device)
    prepare_model(backbone, runtime, max_length, fast_path=model.fast_path)
    return fingerprint


def make_learner(backbone: Backbone, config: StageConfig, runtime: Runtime, lr: float | None, updates: int) -> Learner:
    """Shards the model if asked, so any copy of it must be taken before."""
    model, train = config.model, config.train
    # Compiled dropout draws other masks than the plain layer, so it could not be held to it.
    if runtime.compiles(model.compile) and not model.lora.dropout:
        compile_layers(backbone)
    layers = backbone.layers()
    checkpointing = Checkpointing(
        lambda: checkpoint_layers(layers), is_forbidden=train.activation_checkpointing is False
    )
    if runtime.checkpoints(train.activation_checkpointing) or runtime.checkpoints_layers:
        checkpointing.turn_on()
    elif runtime.recomputes_mlp:
        checkpoint_layers(backbone.mlps())
    backbone.awaits_sharding = False
    return Learner(backbone, layers, runtime, train, lr=lr or 0.0, total_updates=updates, checkpointing=checkpointing)
