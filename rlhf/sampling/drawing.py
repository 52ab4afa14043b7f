"""Draws tokens by Gumbel-max, with random numbers that are a pure function of a key and a position.

Unlike a cumulative sum, a maximum hardly ever changes when logits move by a rounding error. It is taken twice, over
blocks of the vocabulary and then within the chosen block, which is exact and needs hundreds of numbers per token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.sampling.sampler import Sampling

BLOCK = 256
IMPOSSIBLE = -1e4  # A logit whose probability is exactly 0 in float32, yet whose product with it is not NaN.


def draw(logits: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling, static: bool = False) -> Tensor:
    """[3, rows]: each row's token, its log-probability over the whole vocabulary, and the entropy.

    The logits, already divided by the temperature, are overwritten. With `static`, nothing waits for the device.
    """
    # The trainer's own operation: another way of summing the vocabulary would round differently, and bias the KL.
    distribution = torch.log_softmax(logits, -1, out=logits).clamp_(min=IMPOSSIBLE)
    mass = distribution.exp()
    entropy = -(mass * distribution).sum(-1)
    if sampling.temperature == 0:
        tokens = distribution.argmax(-1)
    else:
        tokens = _gumbel_max(_truncate(mass, sampling, static), keys, positions)
    logprobs = distribution.gather(1, tokens[:, None]).squeeze(1)
    return torch.stack([tokens.float(), logprobs, entropy])  # Token ids are exact in float32 up to 16 million.


def _gumbel_max(mass: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    rows, vocabulary = mass.shape
    blocks = (F.pad(mass, (0, -vocabulary % BLOCK)) if vocabulary % BLOCK else mass).view(rows, -1, BLOCK)
    noise = gumbel_noise(keys, positions, BLOCK + blocks.shape[1])
    block = (blocks.sum(-1).log() + noise[:, BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(rows, device=mass.device), block]
    return block * BLOCK + (inside.log() + noise[:, :BLOCK]).argmax(-1)


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows, count], from the SplitMix64 sequence that starts at each key. int64 products wrap around."""
    counter = positions[:, None] * count + torch.arange(1, count + 1, device=keys.device)
    bits = keys[:, None] + counter * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_shift_right(bits, 41).float() + 0.5) / 2**23  # 23 bits, so that it is never rounded to 0 or 1.
    return -(-uniform.log()).log()


def _signed(constant: int) -> int:
    return constant - 2**64


def _shift_right(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _truncate(mass: Tensor, sampling: Sampling, static: bool) -> Tensor:
    """Top-k, then top-p over what is left. Tokens tied with the last one kept stay too."""
    vocabulary = mass.shape[1]
    if sampling.top_k and sampling.top_k < vocabulary:
        top = mass.topk(sampling.top_k).values
        floor = _nucleus_floor(top, top.sum(-1) * sampling.top_p) if sampling.top_p < 1 else top[:, -1]
    elif sampling.top_p < 1:
        floor = _search_nucleus(mass, mass.sum(-1) * sampling.top_p, vocabulary if static else 64)
    else:
        return mass
    return mass.masked_fill_(mass < floor[:, None], 0)


def _nucleus_floor(top: Tensor, wanted: Tensor) -> Tensor:
    needed = (top.cumsum(-1) < wanted[:, None]).sum(-1, keepdim=True)
    return top.gather(1, needed.clamp(max=top.shape[1] - 1)).squeeze(1)


def _search_nucleus(mass: Tensor, wanted: Tensor, width: int) -> Tensor:
    """The nucleus is usually small, so only the rows that need it look further down, and hardly any is sorted."""
    top = mass.topk(min(width, mass.shape[1])).values
    floor = _nucleus_floor(top, wanted)
    if width < mass.shape[1] and (short := top.sum(-1) < wanted).any():
        floor[short] = _search_nucleus(mass[short], wanted[short], width * 16)
    return floor
