"""Picks the scan that trains a hybrid model: flash-linear-attention's on a GPU in 16 bits, if it agrees with ours."""

import logging
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels.recurrence import Branch, FastScan, Tree, fla_scan, recur_from_nothing
from rlhf.kernels.types import Recurrence, Scan
from rlhf.models.proofs import find_problem, kernel_disagreement

logger = logging.getLogger(__name__)

# Three generations, in each of which a segment is longer than the kernels' chunk of 64. The first has more chunks than
# a loop has stages. The short one in the middle passes on much of the state that it was given.
PROOF_TREE = [
    Branch(200, None),
    Branch(66, 0),
    Branch(2, 0),
    Branch(65, 2),
    Branch(1, 2),
    Branch(5, None),
    Branch(9, 5),
]

_verdicts: dict[object, FastScan | None] = {}
"""The policy, the reference and a critic have the same scans, which need one proof and at most one warning."""


def choose_scan(calls: list[Recurrence], device: torch.device, dtype: torch.dtype) -> FastScan | None:
    """None is the plain scan."""
    scans = {_kind(call): call for call in calls if isinstance(call, Scan)}
    if not scans or device.type != "cuda" or dtype == torch.float32:
        return None
    case = (*scans, device, dtype)
    if case not in _verdicts:
        _verdicts[case] = _proven_scan(list(scans.values()), device, dtype)
    return _verdicts[case]


def _kind(call: Scan) -> tuple[object, ...]:
    return call.key.shape[1:], call.value.shape[1:], call.beta is None


def _proven_scan(calls: list[Scan], device: torch.device, dtype: torch.dtype) -> FastScan | None:
    if not find_spec("fla"):
        logger.warning(
            "This model trains faster with flash-linear-attention. In rlhf's folder, run: pip install '.[fla]'"
        )
        return None
    for call in calls:
        if problem := find_problem(partial(scan_problem, fla_scan, call, device, dtype)):
            logger.warning("Training with the slower, plain scan instead of flash-linear-attention's: %s.", problem)
            return None
    return fla_scan


@torch.enable_grad()
def scan_problem(fast_scan: FastScan, like: Scan, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compares the outputs and every gradient with the plain scan's in float32."""
    tree = Tree(PROOF_TREE, device)
    generator = torch.Generator().manual_seed(0)

    def random(example: Tensor) -> Tensor:
        return torch.randn(tree.tokens, *example.shape[1:], generator=generator).to(device)

    query, key = (F.normalize(random(vectors), dim=-1) for vectors in (like.query, like.key))
    # Slowly, or a state that was lost between chunks or segments would hardly show.
    log_decay = -0.02 * random(like.log_decay).abs()
    beta = None if like.beta is None else random(like.beta).sigmoid()
    call = Scan(query, key, random(like.value), log_decay, beta)
    inputs = [tensor.requires_grad_() for tensor in call if tensor is not None]
    upstream = random(like.value)

    def results(outputs: Tensor) -> list[Tensor]:
        gradients = torch.autograd.grad(outputs.float(), inputs, upstream)
        # Apart, so that the long segments cannot hide a short one.
        return [*outputs.split([segment.length for segment in PROOF_TREE]), *gradients]

    return kernel_disagreement(results(fast_scan(tree, call, dtype)), results(recur_from_nothing(tree, call)), dtype)
