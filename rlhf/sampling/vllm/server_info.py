"""What a server says of itself, and whether a run can use it. This is settled before it is sent any weight."""

from http import HTTPStatus

import torch
from transformers import AutoConfig

from rlhf.errors import UserError
from rlhf.models.policy import Policy
from rlhf.sampling.vllm.backend import Settings
from rlhf.sampling.vllm.client import Client, Refusal, ServerGone
from rlhf.sampling.vllm.weights import lora_rank
from rlhf.types import Record

SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def read_settings(client: Client, policy: Policy) -> Settings:
    command = f"VLLM_SERVER_DEV_MODE=1 vllm serve {policy.model.name_or_path} --host 127.0.0.1"
    info = _read_info(client, command)
    config = info["vllm_config"]
    model = config["model_config"]
    if difference := _difference(model["model"], policy):
        raise UserError(f"{client.name} serves {model['model']}, and {difference}. Start it with `{command}`.")
    if model["logprobs_mode"] not in ("raw_logprobs", "processed_logprobs"):
        raise UserError(f"{client.name} gives logits. Start it with --logprobs-mode processed_logprobs.")

    lora, rank = config["lora_config"], lora_rank(policy)
    takes_adapters = bool(lora and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"])
    if takes_adapters and rank > lora["max_lora_rank"]:
        raise UserError(
            f"{client.name} takes adapters up to rank {lora['max_lora_rank']}, and model.lora.rank is {rank}. "
            "Start it with a higher --max-lora-rank."
        )
    return Settings(
        dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
        is_on_cpu=config["device_config"]["device"] == "cpu",
        has_processed_logprobs=model["logprobs_mode"] == "processed_logprobs",
        takes_adapters=takes_adapters,
        is_shared=True,
    )


def _read_info(client: Client, command: str) -> Record:
    try:
        client.call("/v1/models")
    except ServerGone:
        raise UserError(
            f"{client.name} does not answer. Start it with `{command}`, wait until it is ready, and check "
            "rollout.vllm.url."
        ) from None
    except Refusal as refusal:
        wants_key = refusal.status == HTTPStatus.UNAUTHORIZED
        advice = "Put its key in VLLM_API_KEY." if wants_key else "Check that rollout.vllm.url is a vLLM server."
        raise UserError(f"{refusal} {advice}") from None
    try:
        return client.call("/server_info?config_format=json").json()
    except Refusal as refusal:
        if refusal.status != HTTPStatus.NOT_FOUND:
            raise
        raise UserError(
            f"{client.name} is not in dev mode, so it takes no weights. Start it with `{command}`."
        ) from None


def _difference(served: str, policy: Policy) -> str | None:
    """Weights of other shapes would leave the server broken. The proof finds what else may differ."""
    try:
        config = AutoConfig.from_pretrained(served, local_files_only=True, trust_remote_code=False).get_text_config()
    except (OSError, ValueError):  # The server gives only a name. If that means nothing here, loading has to tell.
        return None
    for name in SHAPE:
        theirs, ours = getattr(config, name, None), getattr(policy.text_config, name, None)
        if theirs != ours:
            return f"its {name} is {theirs} where model.name's is {ours}"
    return None
