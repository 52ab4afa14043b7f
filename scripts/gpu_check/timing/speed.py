"""A GRPO step on real shapes, against what the GPU could do at best."""

import re
from collections import defaultdict

import torch

from rlhf.runs.folder import RunFolder, step_name
from rlhf.runs.records import read_records
from rlhf.types import Metrics
from scripts.gpu_check.harness.context import CheckContext
from scripts.gpu_check.machine import ceilings
from scripts.gpu_check.models import settings_of
from scripts.gpu_check.runs import watch
from scripts.gpu_check.timing.workloads import WORKLOADS, Workload
from scripts.shapes import Floor

BANDWIDTH_AIM = 0.70
MATRIX_RATE_AIM = 0.45

Group = tuple[int, list[int]]
"""The length of a prompt, and those of its completions."""


def speed(check: CheckContext, workload: str) -> None:
    work = WORKLOADS[workload].sized_for(check)
    bandwidth, rate = ceilings(check)
    folder = RunFolder(check.folder / "run")
    floor = Floor.of(settings_of(check, work.shape))
    seconds: list[float] = []

    def note_step(step: int, metrics: Metrics) -> None:
        """Each step's figures replace the last one's, so a check that is stopped still has some."""
        groups = _groups(folder, step, work)
        lengths = [length for _, completions in groups for length in completions]
        passes = 2 if work.lora_rank else 3  # Frozen weights need no gradient.
        update = passes * floor.forward_flop(sum(prompt for prompt, _ in groups), sum(lengths)) / rate
        of_bandwidth = least_decoding_seconds(floor, groups, bandwidth, rate) / metrics["time/rollout"]
        of_matrix_rate, peak = update / metrics["time/update"], torch.cuda.max_memory_allocated() / 1e9
        seconds.append(metrics["time/step"])
        check.result.figures.clear()
        check.note(
            f"Steps took {', '.join(f'{one:.2f}' for one in seconds)} s. The last had {len(lengths)} completions, of "
            f"{metrics['completion/length']:.0f} tokens on average and {max(lengths)} at most. "
            f"Sampling {metrics['time/rollout']:.2f} s, {metrics['speed/sampled_tokens_per_second']:,.0f} tokens/s, "
            f"{of_bandwidth:.0%} of the bandwidth. Reference {metrics['time/forward']:.2f} s. "
            f"Update {metrics['time/update']:.2f} s, {metrics['speed/trained_tokens_per_second']:,.0f} tokens/s, "
            f"{of_matrix_rate:.0%} of the matrix rate. Peak {peak:.1f} GB",
            **{name: value for name, value in metrics.items() if name.startswith(("time/", "speed/", "completion/"))},
            of_bandwidth=of_bandwidth,
            of_matrix_rate=of_matrix_rate,
            longest=max(lengths),
            peak_gb=peak,
        )

    watch(folder.path, work.settings(check), work.steps, note_step)
    found = check.result.values
    check.expect(found["longest"] > 1.5 * found["completion/length"], "completions of ragged lengths")
    _hold_to_plan(check, found["peak_gb"])
    check.aim(found["of_bandwidth"] >= BANDWIDTH_AIM, f"{BANDWIDTH_AIM:.0%} of the bandwidth")
    check.aim(found["of_matrix_rate"] >= MATRIX_RATE_AIM, f"{MATRIX_RATE_AIM:.0%} of the matrix rate")


def _hold_to_plan(check: CheckContext, peak_gb: float) -> None:
    plan = re.search(r"^Memory: about ([\d.]+) GB.*", "\n".join(check.messages), re.MULTILINE)
    if not plan:
        check.fail("The run did not say how it fits the GPU")
        return
    check.note(plan[0])
    # The estimate is for completions that all reach the limit. A tiny run's is mostly the allowance for CUDA itself.
    least = 0 if check.tiny else 0.4
    check.expect(least < peak_gb / float(plan[1]) < 1.1, "a peak near its estimate")


def least_decoding_seconds(floor: Floor, groups: list[Group], bandwidth: float, rate: float) -> float:
    """A decoding step serves the completions that have not ended, and is bound by its reading or by its products."""
    seconds = 0.0
    for written in range(max(max(completions) for _, completions in groups)):
        rows = cached_tokens = 0
        for prompt, completions in groups:
            if running := sum(length > written for length in completions):
                rows += running
                cached_tokens += prompt + running * written
        seconds += max(floor.decode_bytes(rows, cached_tokens) / bandwidth, floor.forward_flop(0, rows) / rate)
    return seconds


def _groups(folder: RunFolder, step: int, work: Workload) -> list[Group]:
    lengths = defaultdict(list)
    for record in read_records(folder.rollouts / f"{step_name(step)}.jsonl"):
        length = round(-record["rewards"]["length"] * work.max_new_tokens)
        lengths[record["group"], len(record["prompt"])].append(length)
    return [(prompt, completions) for (_, prompt), completions in lengths.items()]
