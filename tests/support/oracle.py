"""The slow, obvious computations that the fast ones are held to."""

import torch

from rlhf.config.schema.train import ComputeConfig
from rlhf.models.placement import prepare_model
from rlhf.models.policy import Policy
from rlhf.runtime.runtime import Runtime


def distributions(model, prompt, completion, temperature=1.0):
    """[completion tokens, vocabulary] log-probabilities from one unpadded transformers forward pass."""
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def logprobs(model, prompt, completion, temperature=1.0):
    return distributions(model, prompt, completion, temperature)[range(len(completion)), completion]


def relative_error(found, expected):
    """Over two lists of tensors, taken as one vector each."""
    found, expected = (torch.cat([tensor.flatten().double().cpu() for tensor in side]) for side in (found, expected))
    return float((found - expected).norm() / expected.norm())


def prepared_policy(model, temperature=1.0, max_length=256, fast_path=True, **compute):
    runtime = Runtime(ComputeConfig(**compute))
    policy = Policy(model, temperature)
    prepare_model(policy, runtime, max_length, fast_path=fast_path)
    return policy, runtime
