"""The checks of `make gpu-check` on the simulated GPU: they pass, and they fail when the trainer is wrong."""

import gzip
import json
import os
import random
import sys
from unittest.mock import patch

import pytest

from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check.harness.processes import Launch, run_checks
from scripts.gpu_check.harness.results import Results
from scripts.gpu_check.stages import STAGES, Check


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_every_check_passes_with_tiny_shapes(stage, tmp_path, capsys):
    code = gpu_check.main(["--tiny", stage, f"--out={tmp_path}"])
    verdicts = {name: result.verdict for name, result in Results(tmp_path).by_name.items()}
    assert (code, verdicts) == (0, {check.name: "ok" for check in STAGES[stage]}), capsys.readouterr().out


def with_a_kernel_that_ignores_the_window(shop):
    from rlhf.models.packed.attention import varlen_flash_attention
    from scripts.gpu_check.correctness.agreement import agreement

    def kernel(layout, call):
        return varlen_flash_attention(layout, call._replace(window=None))

    with patch("rlhf.models.packed.fast_path.choose_attention_kernel", lambda *_: kernel):
        agreement(shop, "gemma3")


def with_a_resume_that_loses_the_optimiser(shop):
    from rlhf.runs.checkpoint.store import restore
    from scripts.gpu_check.correctness.training import resuming

    def forgetful(source, learners, *others):
        restore(source, learners, *others)
        learners["model"].optimizer.state.clear()

    with patch("rlhf.runs.checkpoint.store.restore", forgetful):
        resuming(shop)


def faults_of(function, folder):
    launch = Launch(folder, os.environ, tiny=True, python=(sys.executable, "-m", "tests.support.simulated_gpu"))
    (ending,) = run_checks([Check("check", function, limit=1000)], launch, seconds=1000)
    return ending.result.faults


@pytest.mark.parametrize(
    ("planted", "fault"),
    [
        (with_a_kernel_that_ignores_the_window, "Expected a gradient as exact as the plain path's"),
        (with_a_resume_that_loses_the_optimiser, "Expected the same weights"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_fails_its_check(planted, fault, tmp_path):
    assert fault in faults_of(f"tests.gpu.test_gpu_check:{planted.__name__}", tmp_path)


@pytest.mark.slow
def test_a_check_runs_on_the_simulated_gpu(tmp_path):
    assert faults_of("scripts.gpu_check.machine:limits", tmp_path) == []


def test_the_floor_of_decoding_follows_the_rows_that_are_left():
    from scripts.gpu_check.timing.speed import least_decoding_seconds
    from scripts.shapes import Floor

    floor = Floor(body=100, head=10, vocabulary=5, cached_per_token=3)
    groups = [(7, [1, 3]), (4, [2, 2])]
    rows_and_cached_tokens = [(4, 7 + 4), (3, 7 + 1 + 4 + 2), (1, 7 + 2)]
    read = sum(2 * (110 + 3 * cached) + 4 * 5 * rows for rows, cached in rows_and_cached_tokens)
    assert least_decoding_seconds(floor, groups, bandwidth=1, rate=1e9) == read
    assert least_decoding_seconds(floor, groups, bandwidth=1e9, rate=1) == 2 * 110 * 8


def test_a_trace_is_summed_by_kernel_and_cut_to_size():
    from scripts.gpu_check.timing.profiling import compress, split_by_launch, top_kernels

    def event(name, correlation, duration=0):
        return {"ph": "X", "name": name, "ts": correlation, "dur": duration, "args": {"correlation": correlation}}

    kernels = [event("_draw", 1, 10), event("gemm", 1, 20), event("gemm", 1, 10), event("adam", 2, 5)]
    in_graphs, others = split_by_launch(kernels, [event("cudaGraphLaunch", 1), event("cudaLaunchKernel", 2), *kernels])
    assert others == kernels[3:]
    rows = top_kernels("in graphs", in_graphs).splitlines()[2:]
    assert rows == ["| `gemm` | 75.0% | 2 | 15.0 |", "| `_draw` | 25.0% | 1 | 10.0 |"]

    many = [event(random.Random(time).randbytes(20).hex(), time) for time in range(1000)]
    trace = compress(many[::-1], most_bytes=10_000)
    kept = json.loads(gzip.decompress(trace))["traceEvents"]
    assert 5_000 < len(trace) <= 10_000 and kept == many[-len(kept) :]
