"""Times one decoding step beside its floor.

The floor is the longer of two times: that of the step's products at the machine's best rate for a large product, and
that of reading its weights and cache once at the machine's best rate for memory.
"""

import argparse
import time
from dataclasses import dataclass
from statistics import median

import rlhf
from rlhf.config.schema.rollout import SamplingConfig
from rlhf.config.schema.train import ComputeConfig
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_language_model
from rlhf.models.packed.fast_path import random_tokens
from rlhf.models.placement import prepare_model
from rlhf.models.policy import Policy
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.base import SamplingParams, SamplingRequest
from rlhf.sampling.engine.engine import Engine
from rlhf.sampling.engine.fused.modules import is_linear
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import StopRule
from rlhf.types import ModelInput
from scripts.bench.comparison.workloads import SMOLLM2
from scripts.bench.measure import matmul_gflops, memory_gigabytes_per_second
from scripts.markdown import markdown_table

CACHE_TOKENS = 2**16


@dataclass(frozen=True)
class Case:
    prompts: int
    group_size: int
    prompt_tokens: int
    steps: int


CASES = {
    "32 rows": Case(4, 8, 100, 128),
    "4 rows": Case(1, 4, 100, 128),
    "1 row": Case(1, 1, 100, 64),
    "128 rows": Case(16, 8, 100, 32),
    "32 rows of 1,000 tokens": Case(32, 1, 1000, 16),
}


def step_seconds(engine: Engine, policy: Policy, case: Case) -> float:
    sampling = SamplingParams(StopRule(case.steps + 1))
    engine.load_weights()
    for number in range(case.prompts):
        prompt = ModelInput(random_tokens(policy.model, case.prompt_tokens, seed=number))
        for sample in range(case.group_size):
            engine.submit(SamplingRequest(prompt, number * case.group_size + sample, sampling))
    engine.step()  # The prefill.
    seconds = []
    for _ in range(case.steps):
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    engine.release()
    return median(seconds)


def floor_seconds(engine: Engine, policy: Policy, case: Case, gflops: float, gigabytes: float) -> float:
    rows = case.prompts * case.group_size
    weights = sum(module.get_parameter("weight").numel() for module in policy.modules() if is_linear(module))
    cached_tokens = case.prompts * case.prompt_tokens + rows * case.steps / 2
    read = weights * policy.compute_dtype.itemsize + cached_tokens * engine.runner.cache.token_bytes
    return max(2 * rows * weights / gflops, read / gigabytes) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.engine.decode", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="; ".join(CASES))
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    args = parser.parse_args()

    rlhf.tune_process()
    runtime = Runtime(ComputeConfig(device="cpu", precision=args.precision))
    policy = Policy(load_language_model(Source("--model", args.model), runtime.dtype)).requires_grad_(False)
    prepare_model(policy, runtime, 2048, fast_path=True)
    engine = build_sampler(policy, runtime, SamplingConfig(cache_tokens=CACHE_TOKENS))
    assert isinstance(engine, Engine)

    rows = []
    with reused_memory(runtime.device):
        gflops, gigabytes = matmul_gflops(dtype=runtime.dtype), memory_gigabytes_per_second()
        for name in args.cases:
            step = step_seconds(engine, policy, CASES[name])
            floor = floor_seconds(engine, policy, CASES[name], gflops, gigabytes)
            rows.append([name, f"{step * 1e3:.1f}", f"{floor * 1e3:.1f}", f"{step / floor:.2f}"])
    print(f"{gflops:.0f} GFLOP/s, {gigabytes:.0f} GB/s.\n")
    print(markdown_table(["case", "step, ms", "floor, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
