"""Convolutions and scans, over trees and step by step, against a loop over one token at a time."""

import random

import pytest
import torch

from rlhf.kernels import states
from rlhf.kernels.decoding import torch_kernels, triton_kernels
from rlhf.kernels.recurrence import Branch, Tree, recur
from rlhf.kernels.types import Convolution, Scan
from tests.support.oracle import relative_error

KINDS = ["convolution", "scan", "delta rule"]
CPU = torch.device("cpu")


def random_call(kind, tokens, key_dim=3, value_dim=5):
    if kind == "convolution":
        return Convolution(torch.randn(tokens, 5), torch.randn(5, 4))
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, 2, key_dim), dim=-1)
    # From a head that forgets nothing to one that forgets at once.
    log_decay = -torch.rand(tokens, 4) * torch.tensor([0.0, 0.1, 2.0, 40.0])
    value = torch.randn(tokens, 4, value_dim)
    return Scan(query, key, value, log_decay, torch.rand(tokens, 4) if kind != "scan" else None)


def one_token(call, token, state):
    if isinstance(call, Convolution):
        window = torch.cat([call.inputs[token][None], state])
        return (window.flip(0) * call.weight.T).sum(0), window[:-1]
    query, key = (vectors[token].repeat_interleave(2, dim=0) for vectors in (call.query, call.key))
    state = state * call.log_decay[token].exp()[:, None, None]
    value = call.value[token]
    if call.beta is not None:
        value = call.beta[token][:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
    state = state + torch.einsum("hk,hv->hkv", key, value)
    return torch.einsum("hk,hkv->hv", query, state), state


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_each_segment_goes_on_from_its_parent(kind, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = rng.choices([1, 2, 8, 9, (5, 30, 130)[seed % 3]], k=rng.randint(1, 9))
    segments = [Branch(length, rng.choice([None, *range(index)])) for index, length in enumerate(lengths)]
    tree, call = Tree(segments, CPU), random_call(kind, sum(lengths))
    first_states = torch.randn(tree.roots, *call.state_shape)
    inputs = [tensor.requires_grad_() for tensor in (*call, first_states) if tensor is not None]

    outputs, last_states, roots = [], [], iter(first_states)
    for length, parent in segments:
        state = next(roots) if parent is None else last_states[parent]
        for _ in range(length):
            output, state = one_token(call, len(outputs), state)
            outputs.append(output)
        last_states.append(state)

    expected, found = (torch.stack(outputs), torch.stack(last_states)), recur(tree, call, first_states)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    upstream = [torch.randn_like(result) for result in expected]
    assert relative_error(*(torch.autograd.grad(side, inputs, upstream) for side in (found, expected))) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernels", [torch_kernels, triton_kernels])
def test_a_step_advances_its_rows_slots_and_no_others(kind, kernels, monkeypatch):
    if kernels is triton_kernels:
        monkeypatch.setattr(pytest.importorskip("rlhf.kernels.triton.states"), "STATE_TILE", 8)
    monkeypatch.setattr(states, "CPU_BLOCK_BYTES", 400)
    torch.manual_seed(0)
    slots, call = [5, 2, 3], random_call(kind, 3)
    store = states.StateCache([(1,), call.state_shape], CPU)
    store.tensors[1] = torch.randn(7, *call.state_shape)
    expected_states, expected = store.tensors[1].clone(), []
    for row, slot in enumerate(slots):
        output, expected_states[slot] = one_token(call, row, expected_states[slot])
        expected.append(output)

    steps = kernels().state_steps(store, 8)
    steps.load(slots)
    torch.testing.assert_close(steps(1, call), torch.stack(expected))
    torch.testing.assert_close(store.tensors[1], expected_states)
