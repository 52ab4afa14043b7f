"""Holds a set of decoding kernels to the plain ones, on random tensors shaped like the model's."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.kernels.cache import PAGE, Cache
from rlhf.kernels.decoding import Kernels, torch_kernels
from rlhf.kernels.types import AttentionCall, AttentionShape, Drawing, Norm, Rotary, Scaling
from rlhf.models.proofs import kernel_disagreement
from rlhf.sampling.plans import decode_plan, prefill_plan
from rlhf.sampling.scheduler import Prefill


@torch.no_grad()
def kernel_problem(kernels: Kernels, like: list[AttentionCall], dtype: torch.dtype, device: torch.device) -> str | None:
    """`like` has a call of each kind that the model makes."""

    def results(own: Kernels) -> list[Tensor]:
        attended = [result for call in like for result in attention_results(own, call, dtype, device)]
        return attended + _other_results(own, dtype, device)

    return kernel_disagreement(results(kernels), results(torch_kernels()), dtype)


def attention_results(kernels: Kernels, like: AttentionCall, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Of a prefill of two sequences that share two pages, and then of a step of each."""
    shape, random = AttentionShape.of(like), _random(dtype, device)
    cache = Cache({like.layer: shape}, dtype, device)
    cache.resize(5)
    attention, pages = kernels.attention(cache), [[1, 2, 3], [1, 2, 4]]
    prefills = [Prefill([0] * (2 * PAGE + 3), 0, pages[0]), Prefill([0] * 5, 2 * PAGE, pages[1])]
    fed = [start + offset for tokens, start, _ in prefills for offset in range(len(tokens))]
    newest = [start + len(tokens) for tokens, start, _ in prefills]
    passes = [
        (prefill_plan(prefills, attention.span_rows), fed),
        (decode_plan(pages, newest, len(pages), attention.span_rows, attention.parallel_spans), newest),
    ]
    results = []
    for plan, positions in passes:
        rows = len(positions)
        call = like._replace(
            query=random(rows, shape.heads, shape.key_dim).transpose(0, 1),
            key=random(rows, shape.kv_heads, shape.key_dim).transpose(0, 1),
            value=random(rows, shape.kv_heads, shape.value_dim).transpose(0, 1),
            scale=shape.key_dim**-0.5,
        )
        angles = random(rows, shape.key_dim)
        query_norm, key_norm = (Norm(1 + 0.3 * random(shape.key_dim).float(), 1e-5) for _ in range(2))
        attention.load(plan)
        attend = attention.at(torch.tensor(positions, device=device))
        results.append(attend(call, Rotary((angles.cos(), angles.sin()), (query_norm, key_norm))))
    return results


def _other_results(kernels: Kernels, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    random = _random(dtype, device)
    hidden, norm = random(3, 96), Norm(random(96).float(), 1e-5)
    drawings = [Drawing(), Drawing(0.0), Drawing(0.5, top_k=5), Drawing(top_p=0.5), Drawing(min_p=0.1)]
    keys, settings = torch.arange(len(drawings), device=device), torch.tensor(drawings, device=device)
    drawn = kernels.draw_rows(3 * random(len(keys), 1008).float(), Scaling(), keys, keys, settings)
    return [kernels.rms_norm(hidden, norm), kernels.gated(hidden, "silu"), *drawn]


def _random(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
