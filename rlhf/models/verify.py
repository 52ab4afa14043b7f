"""Prove, warn, fall back. A fast part fails silently, so it is compared with a plain one before it is used.

A check returns its complaint, or None. `verify` runs checks, and warns of the slower way if one complains.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.runtime.distributed.processes import Processes

logger = logging.getLogger(__name__)

Check = Callable[[], str | None]


def verify(*checks: Check, otherwise: str, processes: Processes | None = None) -> bool:
    """Whether all checks pass. `otherwise` names the slower way, as in "Sampling without fused layers".

    With `processes`, all of them call this together and come to the same answer.
    """
    problem = next(filter(None, map(find_problem, checks)), None)
    if processes:
        problem = next(filter(None, processes.gather(problem)), None)
    if problem:
        warn_of_fallback(otherwise, problem)
    return not problem


def warn_of_fallback(slower_way: str, problem: str) -> None:
    logger.warning("%s, which is slower: %s.", slower_way, problem)


def find_problem(check: Check) -> str | None:
    """The check's complaint, or the error that it ran into."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as refusal:
        return str(refusal)
    except Exception as error:  # An architecture, a torch or a device that we have not seen can fail in any way.
        return f"{type(error).__name__}: {first_line(error)}"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def random_tensors(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """A function from a shape to normal values. It gives the same ones each time that it is made."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def output_disagreement(found: Tensor, expected: Tensor, exact: bool, temperature: float = 1.0) -> str | None:
    """In float32 every token must match. In bf16 rounding moves single tokens far, so only the mean can be judged."""
    # A low temperature magnifies rounding errors along with the logits.
    gaps = (found.float() - expected.float()).abs() * min(temperature, 1.0)
    gap = (gaps.max() if exact else gaps.mean()).item()
    limit = 1e-3 if exact else 0.25
    return None if gap <= limit else f"it differs from a plain forward pass by {gap:.2g}"


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest among the pairs. A NaN counts as infinite."""
    errors = []
    for result, reference in zip(found, expected, strict=True):
        distance = (result.float() - reference.float()).norm()
        errors.append(distance / reference.float().norm().clamp(min=1e-30))
    return torch.stack(errors).nan_to_num(nan=torch.inf).max().item()


def kernel_disagreement(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    error = relative_error(found, expected)
    limit = 1e-4 if dtype == torch.float32 else 3e-2
    return None if error < limit else f"it differs from the portable one by {error:.2g}"
