"""The fused attention kernels that only CUDA has. As there, the scores take none of the device's memory."""

import warnings
from functools import partial
from itertools import pairwise

import torch

from tests.support.simulated_gpu.operators import aten
from tests.support.simulated_gpu.views import like, on_host

FLASH_MAX_DIM = 256


def kernels(card):
    return {
        "_flash_attention_forward": partial(_flash_forward, card),
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    }


def install():
    """A CUDA build would ask the driver which kernel to take, and a CPU build would take none."""
    with warnings.catch_warnings(action="ignore"):
        for key in ("CUDA", "AutogradCUDA"):
            aten.impl("scaled_dot_product_attention", _scaled_dot_product_attention, key)


# The maths, on the host in float32. Tensors are [..., heads, tokens, dim].


def _weights(query, key, bias, scale):
    """Also returns the log of their sum."""
    scores = query @ key.mT * scale + bias
    return scores.softmax(-1).nan_to_num(0.0), scores.logsumexp(-1)


def _attend(query, key, value, bias, scale, dtype):
    weights, total = _weights(query, key, bias, scale)
    return weights.to(dtype).float() @ value, total  # The kernels round the weights for the second product.


def _gradients(upstream, query, key, value, bias, scale):
    weights, _ = _weights(query, key, bias, scale)
    by_weight = upstream @ value.mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True)) * scale
    return by_score @ key, by_score.mT @ query, weights.mT @ upstream


def _hiding(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)


# Flash attention over sequences that are packed into [tokens, heads, dim].


def _by_head(tensor, heads):
    return on_host(tensor).float().transpose(0, 1).repeat_interleave(heads // tensor.shape[1], dim=0)


def _sequences(query_bounds, key_bounds, is_causal, options):
    """Each one's queries, keys and bias. The last query stands at the last key."""
    before, after = (options.get(f"window_size_{side}") for side in ("left", "right"))
    after = 0 if is_causal else after
    spans = zip(pairwise(on_host(query_bounds).tolist()), pairwise(on_host(key_bounds).tolist()), strict=True)
    for (first_query, query_end), (first_key, key_end) in spans:
        queries, keys = query_end - first_query, key_end - first_key
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        visible = torch.ones(queries, keys, dtype=torch.bool)
        if before not in (None, -1):
            visible &= distance <= before
        if after not in (None, -1):
            visible &= distance >= -after
        yield slice(first_query, query_end), slice(first_key, key_end), _hiding(visible)


def _flash_forward(card, query, key, value, query_bounds, key_bounds, most_queries, most_keys, *flags, **options):
    dropout, is_causal, _ = flags
    assert card.is_ampere_or_later, f"A {card.name} has no flash attention."
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[-1] <= FLASH_MAX_DIM and query.shape[-1] % 8 == 0
    assert all(tensor.is_cuda and tensor.stride(-1) == 1 for tensor in (query, key, value))
    for bounds, most in ((query_bounds, most_queries), (key_bounds, most_keys)):
        assert bounds.is_cuda and bounds.dtype == torch.int32 and on_host(bounds).diff().max() <= most
    assert not dropout

    scale = options.get("scale") or query.shape[-1] ** -0.5
    queries, keys, values = (_by_head(tensor, query.shape[1]) for tensor in (query, key, value))
    output, total = torch.zeros_like(queries), torch.zeros(queries.shape[:2])
    for rows, columns, bias in _sequences(query_bounds, key_bounds, is_causal, options):
        inputs = (queries[:, rows], keys[:, columns], values[:, columns])
        output[:, rows], total[:, rows] = _attend(*inputs, bias, scale, query.dtype)
    random_state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    debug_mask = query.new_empty(0)
    return like(query, output.transpose(0, 1)), like(query, total, torch.float32), random_state, unused, debug_mask


def _flash_backward(upstream, query, key, value, _output, _total, query_bounds, key_bounds, *others, **options):
    _, _, _, is_causal, _, _ = others
    scale = options.get("scale") or query.shape[-1] ** -0.5
    upstream, queries, keys, values = (_by_head(tensor, query.shape[1]) for tensor in (upstream, query, key, value))
    by_query, by_key, by_value = map(torch.zeros_like, (queries, keys, values))
    for rows, columns, bias in _sequences(query_bounds, key_bounds, is_causal, options):
        inputs = (queries[:, rows], keys[:, columns], values[:, columns])
        by_query[:, rows], by_key[:, columns], by_value[:, columns] = _gradients(
            upstream[:, rows], *inputs, bias, scale
        )
    by_key, by_value = (gradient.unflatten(0, (key.shape[1], -1)).sum(1) for gradient in (by_key, by_value))
    return tuple(like(query, gradient.transpose(0, 1)) for gradient in (by_query, by_key, by_value))


# Memory-efficient attention over [batch, heads, tokens, dim], which every card has, for any mask and dtype.


def _scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    assert query.dtype == key.dtype == value.dtype and not dropout_p
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    bias = attn_mask
    if bias is not None:
        if bias.dtype == torch.bool:
            bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -torch.inf)
        bias = bias.expand(*query.shape[:-1], key.shape[-2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, bias, True, 0.0, is_causal, scale=scale)[0]


def _efficient_inputs(query, key, value, bias, is_causal, scale):
    assert all(tensor is None or tensor.is_cuda for tensor in (query, key, value, bias))
    bias = 0.0 if bias is None else on_host(bias).float()
    if is_causal:
        bias = bias + _hiding(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril())
    widened = (on_host(tensor).float() for tensor in (query, key, value))
    return *widened, bias, scale or query.shape[-1] ** -0.5


def _token_major(model, values):
    """The kernel's results have their heads side by side in memory."""
    return like(model, values.transpose(1, 2)).transpose(1, 2)


def _efficient_forward(query, key, value, bias, _needs_total, _dropout=0.0, is_causal=False, *, scale=None):
    output, total = _attend(*_efficient_inputs(query, key, value, bias, is_causal, scale), query.dtype)
    total = torch.nn.functional.pad(total, (0, -total.shape[-1] % 32))
    seed, offset = torch.zeros(2, dtype=torch.long).unbind()
    return _token_major(query, output), like(query, total, torch.float32), seed.clone(), offset.clone()


def _efficient_backward(upstream, query, key, value, bias, *others, scale=None):
    _output, _total, _seed, _offset, _dropout, _wanted, *is_causal = others
    inputs = _efficient_inputs(query, key, value, bias, any(is_causal), scale)
    gradients = _gradients(on_host(upstream).float(), *inputs)
    return *(_token_major(query, gradient) for gradient in gradients), None
