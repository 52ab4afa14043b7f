"""What `accelerate launch` asks for. It passes its settings as environment variables, and each is met or refused."""

import os
import re
from typing import NamedTuple

from accelerate.utils import parse_flag_from_env

from rlhf.errors import UserError

OFF = "false|0|no|none"
SHARD = "Set train.sharding=fsdp2 to spread the weights over the processes."
FULL_OR_NONE = "Use FULL_SHARD, or train.sharding=ddp for whole copies."
BY_LAYER = "The trainer shards each of the model's layers by itself."
COMPILES = "model.compile compiles each layer with inductor, in its default mode and for any number of tokens."


class Setting(NamedTuple):
    name: str
    """As Accelerate's config spells it."""
    met: str
    """A pattern of the values that the trainer meets."""
    advice: str


SETTINGS = {
    "ACCELERATE_USE_DEEPSPEED": Setting("use_deepspeed", OFF, f"DeepSpeed is not used. {SHARD}"),
    "ACCELERATE_USE_MEGATRON_LM": Setting("use_megatron_lm", OFF, SHARD),
    "ACCELERATE_MIXED_PRECISION": Setting("mixed_precision", "no|bf16|fp16", "Use bf16."),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": Setting(
        "gradient_accumulation_steps", "1|auto|none", "Set the whole step's size. It is cut into micro-batches for you."
    ),
    "ACCELERATE_GRADIENT_CLIPPING": Setting("gradient_clipping", "auto|none", "Set train.max_grad_norm."),
    "ACCELERATE_DYNAMO_BACKEND": Setting("dynamo_backend", "no|inductor", COMPILES),
    "PARALLELISM_CONFIG_TP_SIZE": Setting("parallelism_config_tp_size", "1", SHARD),
    "PARALLELISM_CONFIG_CP_SIZE": Setting("parallelism_config_cp_size", "1", SHARD),
    "PARALLELISM_CONFIG_SP_SIZE": Setting("parallelism_config_sp_size", "1", SHARD),
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": Setting(
        "parallelism_config_dp_replicate_size", "1", f"There is no hybrid sharding. {FULL_OR_NONE}"
    ),
}
COMPILER_SETTINGS = {
    "ACCELERATE_DYNAMO_MODE": Setting("dynamo_mode", "default", COMPILES),
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": Setting("dynamo_use_fullgraph", OFF, COMPILES),
    "ACCELERATE_DYNAMO_USE_DYNAMIC": Setting("dynamo_use_dynamic", "true|1|none", COMPILES),
}
FSDP_SETTINGS = {
    "FSDP_SHARDING_STRATEGY": Setting("fsdp_sharding_strategy", "full_shard|1|no_shard|3|none", FULL_OR_NONE),
    "FSDP_RESHARD_AFTER_FORWARD": Setting(
        "fsdp_reshard_after_forward", "true|full_shard|1|no_shard|3|none", FULL_OR_NONE
    ),
    "FSDP_OFFLOAD_PARAMS": Setting(
        "fsdp_offload_params", OFF, "train.offload_frozen=true offloads the models that are not trained."
    ),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": Setting(
        "fsdp_activation_checkpointing_offload", OFF, "Lower train.micro_batch_tokens to keep fewer activations."
    ),
    "FSDP_AUTO_WRAP_POLICY": Setting("fsdp_auto_wrap_policy", "transformer_based_wrap", BY_LAYER),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": Setting(
        "fsdp_transformer_layer_cls_to_wrap", r"(\w*(layer|block)(, ?|$))+", BY_LAYER
    ),
    "FSDP_IGNORED_MODULES": Setting("fsdp_ignored_modules", "none", BY_LAYER),
    "FSDP_BACKWARD_PREFETCH": Setting("fsdp_backward_prefetch", "backward_pre", "FSDP2 always fetches a layer ahead."),
}


def require_supported_launch() -> None:
    settings = SETTINGS | (FSDP_SETTINGS if _uses_fsdp() else {})
    processes = os.environ.get("WORLD_SIZE", "1")
    settings["PARALLELISM_CONFIG_DP_SHARD_SIZE"] = Setting(
        "parallelism_config_dp_shard_size", f"1|{processes}", f"Weights are spread over all {processes} processes."
    )
    settings |= COMPILER_SETTINGS if asks_to_compile() else {}

    problems = [
        f"Accelerate's config has {setting.name}: {value}, which is not supported. {setting.advice}"
        for variable, setting in settings.items()
        if (value := os.environ.get(variable)) and not re.fullmatch(setting.met, value, re.IGNORECASE)
    ]
    if problems:
        raise UserError("\n".join([*problems, "Take it out of that config, or off `accelerate launch`."]))


def asks_to_shard() -> bool:
    strategies = {os.environ.get(name, "").lower() for name in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD")}
    return _uses_fsdp() and not strategies & {"no_shard", "3"}


def asks_to_checkpoint() -> bool:
    return _uses_fsdp() and parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")


def asks_to_compile() -> bool:
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "").lower() == "inductor"


def _uses_fsdp() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")
