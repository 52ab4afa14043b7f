"""The steps from a loaded model to one that learns, which every objective takes."""

import torch

from rlhf.config.schema.model import ModelConfig
from rlhf.config.schema.train import OptimizationConfig
from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.models.compiling import compile_layers
from rlhf.models.layers import checkpoint_layers
from rlhf.models.peft.lora import add_lora
from rlhf.models.peft.quantization import quantize
from rlhf.models.placement import prepare_model
from rlhf.runtime.optimizer import Learner
from rlhf.runtime.out_of_memory import Checkpointing
from rlhf.runtime.runtime import Runtime


def weight_dtype(model: ModelConfig, runtime: Runtime) -> torch.dtype:
    """What to load a model in for training. Trained weights are float32: in bf16, small updates round to nothing."""
    return runtime.dtype if model.lora.rank else torch.float32


def make_trainable(backbone: Backbone, model: ModelConfig, seed: int, runtime: Runtime, max_length: int) -> None:
    """Adds LoRA if asked, and picks the model's path and precision."""
    if model.lora.rank:
        add_lora(backbone.model, model.lora, seed)
    place(backbone, model, runtime, max_length)


def place(backbone: Backbone, model: ModelConfig, runtime: Runtime, max_length: int) -> None:
    """For a model that has its adapters: quantises its base if asked, and picks its path and precision."""
    if backbone.model.config.model_type == "reformer":
        raise UserError("model.name: a Reformer has no backward pass with its dropout off. Give another model.")
    if model.quantize:
        if runtime.sharded:
            raise UserError("model.quantize: a quantised base cannot be sharded. Use train.sharding=ddp.")
        quantize(backbone.model, model.quantize, runtime.device)
    prepare_model(backbone, runtime, max_length, fast_path=model.fast_path)


def make_learner(
    backbone: Backbone,
    model: ModelConfig,
    train: OptimizationConfig,
    runtime: Runtime,
    *,
    lr: float,
    total_updates: int,
) -> Learner:
    """Shards the model if asked, so any copy of it must be taken before."""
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
    return Learner(backbone, layers, runtime, train, lr=lr, total_updates=total_updates, checkpointing=checkpointing)
