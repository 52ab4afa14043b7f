"""The proof at the start finds faults that show only at length."""

from dataclasses import replace

import pytest
import torch

from rlhf.kernels.decoding import torch_kernels
from rlhf.kernels.logits import draw_rows
from rlhf.kernels.paged_attention import PagedAttention
from rlhf.kernels.types import AttentionCall
from rlhf.sampling.engine.kernel_proof import kernel_problem


def problem(window=None, dtype=torch.bfloat16, **faulty):
    call = AttentionCall(0, *torch.empty(3, 2, 1, 8), 1.0, window, None)
    return kernel_problem(torch_kernels()._replace(**faulty), [call], dtype, torch.device("cpu"))


def attention_with_window(window):
    class Faulty(PagedAttention):
        def _attend(self, slots, call, rotary=None):
            return super()._attend(slots, call._replace(window=window), rotary)

    return Faulty


@pytest.mark.parametrize("window", [None, 4096])
def test_sound_kernels_pass(window):
    assert problem(window) is None


def test_attention_that_forgets_all_but_three_tiles_is_found():
    assert "differs" in problem(attention=attention_with_window(3 * 64))


def test_attention_that_ignores_a_long_window_is_found():
    assert "differs" in problem(window=4096, attention=attention_with_window(None))


@pytest.mark.parametrize(("has_few_rows", "kept_parts"), [(True, 32), (False, 0)])
def test_attention_that_loses_parts_in_either_kind_of_decoding_step_is_found(has_few_rows, kept_parts):
    class Faulty(PagedAttention):
        def load(self, plan):
            if plan.has_few_rows == has_few_rows:
                plan = replace(plan, early=[span for span in plan.early if span.part < kept_parts])
            super().load(plan)

    assert "differs" in problem(attention=Faulty)


def test_drawing_that_stops_short_of_the_vocabulary_s_end_is_found():
    assert "differs" in problem(draw_rows=lambda products, *others: draw_rows(products[:, :8192], *others))
