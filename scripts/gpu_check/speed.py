"""A GRPO step on real shapes, against what the GPU could do at best."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.benchmark import Timer

from rlhf.config.schema import TrainConfig
from rlhf.memory.plan import describe_run
from rlhf.rollout.prompts import read_prompts
from rlhf.runtime.runtime import Runtime
from scripts.gpu_check.workshop import Workshop, peak_gb, random_prompts, require, train
from scripts.shapes import Floor

STEPS = 3  # The first two warm up, and the last is timed.
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    new_tokens: int
    lora_rank: int = 0

    def on(self, shop: Workshop) -> tuple[TrainConfig, list[str]]:
        prompts, new_tokens = (2, 6) if shop.tiny else (self.prompts, self.new_tokens)
        settings = {
            "rollout": {"prompts_per_step": prompts, "group_size": GROUP_SIZE, "max_new_tokens": new_tokens},
            "model.lora.rank": self.lora_rank,
            "train.steps": STEPS,
            "algo.kl.coef": 0.04,
        }
        return shop.config(self.shape, settings), random_prompts(prompts, longest=8 if shop.tiny else 128)


WORKLOADS = {
    "0.5B": Workload("0.5B", 64, 512),
    "1.7B": Workload("1.7B", 32, 1024),
    "8B-LoRA": Workload("8B", 16, 512, lora_rank=16),
}


def speed(shop: Workshop, name: str) -> str:
    workload = WORKLOADS[name]
    config, rows = workload.on(shop)
    prompts = read_prompts(config.model, config.data, config.rollout.max_new_tokens, config.seed, rows)
    job = describe_run(config, Runtime(config.train), prompts.training)
    assert job is not None
    run = train(config, rows)
    step, peak, estimate = run.metrics[-1], peak_gb(run), job.estimate().peak / 1e9
    shop.step_seconds[name] = step["time/step"]

    floor, (bandwidth, rate) = Floor.of(shop.settings(workload.shape)), ceilings(shop.device)
    prompt_tokens, completions = sum(map(len, rows)), len(rows) * GROUP_SIZE
    # A random model hardly ever stops, so all completions have about the mean length.
    length = round(step["completion/length"])
    decoding = sum(
        max(floor.decode_bytes(completions, cached) / bandwidth, floor.forward_flop(0, completions) / rate)
        for cached in range(prompt_tokens, prompt_tokens + completions * length, completions)
    )
    passes = 2 if workload.lora_rank else 3  # Frozen weights need no gradient.
    update = passes * floor.forward_flop(prompt_tokens, completions * length) / rate
    figures = (
        f"{step['time/step']:.2f} s a step. "
        f"Sampling {step['time/rollout']:.2f} s, {step['speed/sampled_tokens_per_second']:,.0f} tokens/s, "
        f"{decoding / step['time/rollout']:.0%} of the bandwidth. Reference {step['time/forward']:.2f} s. "
        f"Update {step['time/update']:.2f} s, {step['speed/trained_tokens_per_second']:,.0f} tokens/s, "
        f"{update / step['time/update']:.0%} of the matrix rate. Peak {peak:.1f} GB, estimated {estimate:.1f}, "
        f"with micro-batches of {job.micro_batch_tokens}. First step {run.metrics[0]['time/step']:.0f} s"
    )
    # A tiny run's memory is that of whatever else its process has imported.
    return require({"a peak near its estimate": shop.tiny or 0.6 * estimate < peak < 1.1 * estimate}, figures)


def limits(shop: Workshop) -> str:
    bandwidth, rate = ceilings(shop.device)
    return f"a copy moves {bandwidth / 1e12:.2f} TB/s, and a bf16 product runs at {rate / 1e12:.0f} TFLOP/s"


@cache
def ceilings(device: torch.device) -> tuple[float, float]:
    """Bytes a second, read and written, in a large copy; and FLOP a second in a large product."""
    side = 8192 if device.type == "cuda" else 64
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    source, target = matrix.repeat(8, 1), matrix.repeat(8, 1)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source)), 2 * side**3 / _seconds(lambda: matrix @ matrix)


def _seconds(work: Callable[[], Any]) -> float:
    return min(Timer("work()", globals={"work": work}).timeit(10).mean for _ in range(3))
