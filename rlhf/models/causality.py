"""Whether a model's tokens see only earlier ones."""

import torch

from rlhf.errors import UserError
from rlhf.models.backbone import Backbone
from rlhf.models.fast_path import probe_output, random_tokens
from rlhf.models.loading import quiet_transformers
from rlhf.models.packing import Example
from rlhf.models.policy import Policy
from rlhf.models.proofs import find_problem
from rlhf.types import ModelInput

SEES_LATER = "its tokens see later ones"
POLICY_LIMIT = 5e-3
"""In nats. Rounding moves a log-probability by less, in TF32 too."""
SCORER_LIMIT = 1e-5
"""Strict, since a scorer that is wrongly taken to see later tokens only has its padding masked."""


@torch.no_grad()
def check_causality(backbone: Backbone) -> None:
    """Sets `is_causal`. A policy has to be, or it would learn to read its targets off the later tokens."""
    start, *ends = (random_tokens(backbone.model, 6, seed) for seed in range(3))
    examples = [Example(ModelInput(start), end, read=range(len(start) - 1), targets=start[1:]) for end in ends]
    limit = POLICY_LIMIT if isinstance(backbone, Policy) else SCORER_LIMIT

    def check() -> str | None:
        with quiet_transformers():
            one, other = probe_output(backbone, examples).chunk(2)
        return SEES_LATER if (one - other).abs().max() > limit else None

    problem = find_problem(check)
    backbone.is_causal = problem is None
    if not problem or not isinstance(backbone, Policy):
        return
    name = type(backbone.model).__name__
    if problem == SEES_LATER:
        raise UserError(
            f"model.name: {name} cannot be trained to write text from left to right: {problem}. "
            "Give a causal language model. An encoder such as BERT can serve as a reward model."
        )
    raise UserError(
        f"model.name: {name} fails on a plain pass over token ids: {problem.rstrip('.')}. "
        "Give a model that needs no other input, or try train.precision=fp32."
    )
