"""What `accelerate launch` asks for. It passes its settings as environment variables, and each is met or refused."""

import os
import re

from accelerate.utils import parse_flag_from_env

from rlhf.errors import UserError

OFF = "false|0|no|none"
SHARD = "Set train.sharding=fsdp2 to spread the weights over the processes."
FULL_OR_NONE = "Use FULL_SHARD, or train.sharding=ddp for whole copies."
BY_LAYER = "The trainer shards each of the model's layers by itself."
COMPILES = "model.compile compiles each layer with inductor, in its default mode and for any number of tokens."


# By variable: a pattern of the values that the trainer meets, and the advice for any other.
SETTINGS = {
    "ACCELERATE_USE_DEEPSPEED": (OFF, f"DeepSpeed is not used. {SHARD}"),
    "ACCELERATE_USE_MEGATRON_LM": (OFF, SHARD),
    "ACCELERATE_MIXED_PRECISION": ("no|bf16|fp16", "Use bf16."),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (
        "1|auto|none",
        "Set the whole step's size. It is cut into micro-batches for you.",
    ),
    "ACCELERATE_GRADIENT_CLIPPING": ("auto|none", "Set train.max_grad_norm."),
    "ACCELERATE_DYNAMO_BACKEND": ("no|inductor", COMPILES),
    "PARALLELISM_CONFIG_TP_SIZE": ("1", SHARD),
    "PARALLELISM_CONFIG_CP_SIZE": ("1", SHARD),
    "PARALLELISM_CONFIG_SP_SIZE": ("1", SHARD),
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": ("1", f"There is no hybrid sharding. {FULL_OR_NONE}"),
}
COMPILER_SETTINGS = {
    "ACCELERATE_DYNAMO_MODE": ("default", COMPILES),
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": (OFF, COMPILES),
    "ACCELERATE_DYNAMO_USE_DYNAMIC": ("true|1|none", COMPILES),
}
FSDP_SETTINGS = {
    "FSDP_SHARDING_STRATEGY": ("full_shard|1|no_shard|3|none", FULL_OR_NONE),
    "FSDP_RESHARD_AFTER_FORWARD": ("true|full_shard|1|no_shard|3|none", FULL_OR_NONE),
    "FSDP_OFFLOAD_PARAMS": (OFF, "train.offload_frozen=true offloads the models that are not trained."),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (OFF, "Lower train.micro_batch_tokens to keep fewer activations."),
    "FSDP_AUTO_WRAP_POLICY": ("transformer_based_wrap", BY_LAYER),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": (r"(\w*(layer|block)(, ?|$))+", BY_LAYER),
    "FSDP_IGNORED_MODULES": ("none", BY_LAYER),
    "FSDP_BACKWARD_PREFETCH": ("backward_pre", "FSDP2 always fetches a layer ahead."),
}


def require_supported_launch() -> None:
    settings = SETTINGS | (FSDP_SETTINGS if _uses_fsdp() else {})
    processes = os.environ.get("WORLD_SIZE", "1")
    over_all = f"Weights are spread over all {processes} processes."
    settings["PARALLELISM_CONFIG_DP_SHARD_SIZE"] = (f"1|{processes}", over_all)
    settings |= COMPILER_SETTINGS if asks_to_compile() else {}

    problems = []
    for variable, (met, advice) in settings.items():
        value = os.environ.get(variable)
        if value and not re.fullmatch(met, value, re.IGNORECASE):
            key = variable.lower().removeprefix("accelerate_").replace("transformer_cls", "transformer_layer_cls")
            problems.append(f"Accelerate's config has {key}: {value}, which is not supported. {advice}")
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
