"""What the engine does with a recurrent state. Requests at random times are in test_engine.py."""

import torch

from rlhf.kernels.paged_attention import BLOCK_SIZE
from rlhf.sampling.base import SamplingParams, SamplingRequest
from rlhf.sampling.engine import engine as engine_module
from rlhf.sampling.stopping import StopRule
from rlhf.types import ModelInput
from tests.models.packed.test_fast_path import build
from tests.sampling.helpers import RELATED, START, assert_as_if_alone, engine_for, generate
from tests.sampling.test_engine import count_fed_tokens

QWEN = "qwen3_5_text"


def test_a_group_s_prompt_is_computed_once_and_a_shared_start_twice():
    engine = engine_for(build(QWEN))
    fed, system = count_fed_tokens(engine), START[: 2 * BLOCK_SIZE]
    own = [[token] * (BLOCK_SIZE + 4) for token in range(4)]
    results = generate(engine, [system + tokens for tokens in own], samples=4)
    prefilled = sum(fed) - sum(len(one.ids) for _, one in results)
    assert prefilled == 2 * len(system) + sum(len(tokens) - 1 for tokens in own)
    assert_as_if_alone(results, build(QWEN))


def test_a_turn_costs_the_same_however_many_came_before():
    engine, sampling = (
        engine_for(build(QWEN), burst=3, cache_tokens=40 * BLOCK_SIZE),
        SamplingParams(StopRule(BLOCK_SIZE - 3)),
    )
    fed, history, costs = count_fed_tokens(engine), START, []
    engine.load_weights()
    for turn in range(6):
        engine.submit(SamplingRequest(ModelInput(history), turn, sampling))
        while not (finished := engine.step()):
            pass
        history = [*history, *finished[0][1].ids, 1, 2, 3]
        costs.append(sum(fed) - sum(costs))
    assert_as_if_alone(finished, build(QWEN))
    assert costs[1:] == [BLOCK_SIZE + (len(START) - 1) % BLOCK_SIZE + BLOCK_SIZE - 3] * 5


def test_with_memory_for_two_states_two_rows_run_at_a_time(monkeypatch):
    engine, rows = engine_for(build(QWEN)), []
    monkeypatch.setattr(engine_module, "CPU_STATE_BYTES", 2 * engine.runner.states.slot_bytes)
    engine.weights.policy.model.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    assert_as_if_alone(generate(engine, RELATED), build(QWEN))
    assert max(rows) == 2 and len(engine.runner.states.tensors[0]) == 2


def test_garbage_in_a_new_slot_is_never_seen(monkeypatch):
    engine = engine_for(build(QWEN), burst=2, capture=lambda step: step() or step)
    resize = engine.runner.states.resize

    def resize_with_garbage(slots, kept):
        resize(slots, kept)
        for tensor in engine.runner.states.tensors:
            tensor[kept:] = torch.nan

    monkeypatch.setattr(engine.runner.states, "resize", resize_with_garbage)
    assert_as_if_alone(generate(engine, [*RELATED, [7]]), build(QWEN))
