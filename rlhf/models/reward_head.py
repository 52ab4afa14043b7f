"""A reward model's head: what LoRA leaves whole, which token pads, and the shift that centres its scores."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.config.schema import LoraConfig
from rlhf.models.lora import add_lora, head_names
from rlhf.models.packing import Example
from rlhf.models.scorer import Scorer

RIDGE = 1e-3
"""As a share of the features' mean variance. It keeps a shift from fitting its sample alone."""


class PairScorer(Scorer):
    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The score. Without gradient, also the features that `shifted_parameter` multiplies: a bias's is 1."""
        if torch.is_grad_enabled():
            return super().forward(examples)
        if self.is_decoder and self.model.score.bias is None:
            hidden = self.hidden_states(examples).float()
            return torch.cat([F.linear(hidden, self.model.score.weight.float()), hidden], dim=1)
        return F.pad(super().forward(examples), (0, 1), value=1.0)


def shifted_parameter(model: Any) -> nn.Parameter | None:
    """The last layer's bias, or the weight of a decoder's, which has none."""
    heads = (module for name in head_names(model) for module in getattr(model, name).modules())
    last = [module for module in heads if isinstance(module, nn.Linear) and module.out_features == 1]
    if last and last[-1].bias is not None:
        return last[-1].bias
    return last[-1].weight if last and last[-1] is getattr(model, "score", None) else None


def centring_shift(scores: Tensor, features: Tensor) -> Tensor:
    """The shift s that makes the mean of `scores + features @ s` zero, while `features @ s` varies least."""
    features = features.double()
    mean = features.mean(0)
    spread = (features - mean).T @ (features - mean) / len(features)
    spread.diagonal().add_(RIDGE * spread.diagonal().mean() + 1e-12)
    direction = torch.linalg.solve(spread, mean)
    return (-scores.double().mean() * direction / (direction @ mean)).float()


def add_scorer_lora(model: Any, config: LoraConfig, seed: int, *, to_save: bool = False, **peft_options: Any) -> Any:
    """An encoder's pooler may be new, and so in no base model. It is trained whole, as the head is."""
    pooler = getattr(model.base_model, "pooler", None)
    has_pooler = isinstance(pooler, nn.Module)
    if has_pooler:
        peft_options["exclude_modules"] = r".*\bpooler\..*"
    if to_save:
        peft_options |= {"task_type": "SEQ_CLS", "modules_to_save": head_names(model) + ["pooler"] * has_pooler}
    wrapper = add_lora(model, config, seed, **peft_options)
    if isinstance(pooler, nn.Module):
        pooler.float().requires_grad_()
    return wrapper


def choose_pad_id(model: Any, tokenizer: Any, last_id: int) -> int | None:
    """transformers scores a batch only with a pad token, and a decoder's at the last token that is not one.

    A model's own stays, since its adapter could not change it. A new one is not `last_id`, which ends a text.
    """
    own = getattr(model.config.get_text_config(), "pad_token_id", None)
    if own is not None and 0 <= own < len(tokenizer):
        return own
    usual = (tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids)
    return next((token for token in usual if token not in (None, last_id)), tokenizer.eos_token_id)
