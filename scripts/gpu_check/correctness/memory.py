"""A run whose GPU shrinks under it must go on, and take the update that it would have taken."""

import gc

import torch

from rlhf.types import Metrics
from scripts.gpu_check.harness.context import CheckContext
from scripts.gpu_check.models import save_model
from scripts.gpu_check.runs import base_settings, random_prompts, watch

STEPS = 2
SHARE_LEFT = 0.6
"""Of the memory that a step takes, over and above what stays between steps."""


def recovery(check: CheckContext) -> None:
    # Long prompts and short completions, so that the update's activations are most of a step's memory.
    prompts = random_prompts(4, longest=32) if check.tiny else random_prompts(16, longest=1024)
    settings = [
        *base_settings(check, save_model(check, "learner"), prompts),
        f"rollout.group_size={2 if check.tiny else 8}",
        "rollout.max_new_tokens=3",
        "train.lr=0",  # Both runs then draw the same samples.
    ]
    taken_by_step = {}

    def measure(step: int, _: Metrics) -> None:
        taken_by_step[step] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def shrink(step: int, _: Metrics) -> None:
        if step == STEPS - 1:
            torch.cuda.empty_cache()
            limit = torch.cuda.memory_reserved() + SHARE_LEFT * taken_by_step[STEPS]
            # Unlike a large tensor that fills the card, this leaves the checks beside it alone.
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)

    unhindered = watch(check.folder / "unhindered", settings, STEPS, measure)
    check.note(f"A step takes {taken_by_step[STEPS] / 1e6:,.1f} MB, and was then given {SHARE_LEFT:.0%} of that")
    check.expect(not check.warnings, "no warning while there is room")
    gc.collect()
    hindered = watch(check.folder / "hindered", settings, STEPS, shrink)

    retries = [warning for warning in check.warnings if warning.startswith("Out of memory")]
    check.warnings[:] = [warning for warning in check.warnings if warning not in retries]
    wanted, found = (run.metrics[-1] for run in (unhindered, hindered))
    error = abs(found["policy/grad_norm"] / wanted["policy/grad_norm"] - 1)
    check.note(" ".join([*retries[-1:], f"The gradient's norm differs by {error:.1e}"]))
    check.expect(retries, "the run to say that it ran out of memory")
    check.expect(found["reward/mean"] == wanted["reward/mean"], "the same samples")
    check.expect(error < 0.02, "the same gradient")
