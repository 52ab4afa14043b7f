"""A trace of one step by torch's profiler, and the kernels that take most of its time."""

import gzip
import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from rlhf.types import Metrics
from scripts.gpu_check.harness.context import CheckContext
from scripts.gpu_check.runs import watch
from scripts.gpu_check.timing.workloads import WORKLOADS

Event = dict[str, Any]

WORKLOAD = replace(WORKLOADS["0.5B"], max_new_tokens=256)  # A whole one has over 250,000 launches.
TRACE_FILE = "trace.json.gz"
MOST_TRACE_BYTES = 15_000_000
GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
TOP_KERNELS = 12


def profile(check: CheckContext) -> None:
    work = WORKLOAD.sized_for(check)
    # The simulated GPU launches nothing that a profiler could see, so there the host's operators stand for kernels.
    activities = [ProfilerActivity.CPU, *([] if check.tiny else [ProfilerActivity.CUDA])]
    profiler = torch.profiler.profile(activities=activities)

    def trace_last_step(step: int, _: Metrics) -> None:
        torch.cuda.synchronize()
        if step == work.steps - 1:
            profiler.start()
        elif step == work.steps:
            profiler.stop()

    run = watch(check.folder / "run", work.settings(check), work.steps, trace_last_step)
    whole = check.folder / "trace.json"
    profiler.export_chrome_trace(str(whole))
    events = json.loads(whole.read_text(errors="replace"), strict=False)["traceEvents"]

    check.output.mkdir(parents=True, exist_ok=True)
    trace = compress(events, MOST_TRACE_BYTES)
    (check.output / TRACE_FILE).write_bytes(trace)
    kernels = [event for event in events if event.get("cat") in (("cpu_op",) if check.tiny else GPU_WORK)]
    in_graphs, others = split_by_launch(kernels, events)
    check.result.details = f"{top_kernels('in CUDA graphs', in_graphs)}\n\n{top_kernels('outside them', others)}"
    busy = sum(kernel["dur"] for kernel in kernels) / 1e6
    before, traced = (step["time/step"] for step in run.metrics[-2:])
    check.note(f"{len(kernels):,} kernels ran for {busy:.2f} s, in a step of {traced:.2f} s ({before:.2f} s untraced)")
    check.note(f"{TRACE_FILE} has {len(trace) / 1e6:.1f} MB")
    check.expect(kernels, "the profiler to see kernels")


def compress(events: list[Event], most_bytes: int) -> bytes:
    """A trace that is too large loses its earliest events. The last decoding steps and the update come after them."""
    names = [event for event in events if event.get("ph") == "M"]
    timed = sorted((event for event in events if event.get("ph") != "M"), key=lambda event: event.get("ts", 0))
    while True:
        trace = gzip.compress(json.dumps({"traceEvents": names + timed}).encode(), compresslevel=6)
        if len(trace) <= most_bytes or not timed:
            return trace
        timed = timed[len(timed) // 3 + 1 :]


def split_by_launch(kernels: list[Event], events: list[Event]) -> tuple[list[Event], list[Event]]:
    """Those that a CUDA graph launched, which is to say the decoding steps', and the others."""
    replays = {event["args"]["correlation"] for event in events if "GraphLaunch" in event.get("name", "")}
    in_graphs: list[Event] = []
    others: list[Event] = []
    for kernel in kernels:
        (in_graphs if kernel.get("args", {}).get("correlation") in replays else others).append(kernel)
    return in_graphs, others


def top_kernels(where: str, kernels: list[Event]) -> str:
    microseconds = defaultdict(list)
    for kernel in kernels:
        microseconds[kernel["name"]].append(kernel["dur"])
    total = sum(map(sum, microseconds.values()))
    lines = [f"| kernel {where} ({total / 1e3:,.0f} ms in all) | share | calls | µs a call |", "|---|---|---|---|"]
    for name, calls in sorted(microseconds.items(), key=lambda item: -sum(item[1]))[:TOP_KERNELS]:
        short_name = name.removeprefix("void ").replace("at::native::", "")[:100]
        lines.append(f"| `{short_name}` | {sum(calls) / total:.1%} | {len(calls)} | {sum(calls) / len(calls):.1f} |")
    return "\n".join(lines)
