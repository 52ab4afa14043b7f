"""Real models' shapes with no weights, on machines that are only pretended."""

from types import SimpleNamespace

import torch
import transformers

from rlhf.config.layers import merge
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.memory import plan
from rlhf.rollout.prompts import read_prompts
from rlhf.runtime.runtime import Runtime
from rlhf.types import UserObjects
from tests.support.tiny import tiny_tokenizer

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", (151936, 896, 4864, 24, 14), {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "Qwen3-4B": ("qwen3", (151936, 2560, 9728, 36, 32), {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
}


def save_shape(folder, name):
    family, sizes, others = SHAPES[name]
    settings = dict(zip(SIZES, sizes, strict=True)) | others
    transformers.AutoConfig.for_model(family, max_position_embeddings=32768, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def pretend(monkeypatch, model, *overrides, capacity, gpus=0, ram=1e12, dtype=torch.bfloat16):
    """The arguments of `plan_memory`. With several GPUs, the last has the least memory."""
    config = build(TrainConfig, merge(parse_overrides(TrainConfig, [f"model.name={model}", *overrides])))
    runtime = Runtime(config.train)
    if gpus:
        runtime.device, runtime.dtype = torch.device("cuda"), dtype
        runtime.sharded, runtime.offload_frozen = config.train.sharding == "fsdp2", bool(config.train.offload_frozen)
        runtime.processes = SimpleNamespace(count=gpus, is_main=True, gather=lambda own: [own * 2] * (gpus - 1) + [own])
    monkeypatch.setattr(plan, "memory_capacity", lambda device: ram if gpus and device.type == "cpu" else capacity)
    rows = ["a" * 50, "b" * 150]
    return config, runtime, read_prompts(config, UserObjects(rows=rows)).training
