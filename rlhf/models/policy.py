"""A causal language model as the log-probabilities of given tokens: the policy, its reference and a teacher."""

from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.kernels.logits import Softmax, token_statistics
from rlhf.kernels.products import float_product
from rlhf.kernels.transfer import to_device
from rlhf.models.backbone import Backbone
from rlhf.models.lm_head import LmHead, TokenLoss
from rlhf.models.packed.batching import Example

Logits = Callable[[slice], Tensor]
"""Some of a micro-batch's target tokens -> their logits over the temperature, [tokens, vocabulary] in float32."""


class Policy(Backbone):
    def __init__(self, model: PreTrainedModel, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.temperature = temperature
        self.chunked_head = False
        """Whether `LmHead` computes this model's logits. Otherwise the model does, all at once."""
        self.softmax = Softmax

    @classmethod
    def for_rollout(cls, model: PreTrainedModel, rollout: SamplingConfig) -> Self:
        """Its log-probabilities are those of the distribution that is sampled. Greedy decoding takes them at 1."""
        return cls(model, rollout.temperature or 1.0)

    def forward(
        self, examples: Sequence[Example], objective: TokenLoss | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The targets' log-probabilities, flat and without gradient. With an objective: (its loss, those)."""
        targets = to_device([token for example in examples for token in example.targets], self.device)
        if not self.chunked_head:
            return self._from_all_logits(examples, targets, objective)
        head = LmHead(self.model, self.compute_dtype, self.temperature, self.softmax)
        if objective is None:
            logprobs, _ = head.statistics(self.hidden_states(examples), targets)
            return logprobs
        # Held while the body runs, whose activations would leave a CPU's heap without gaps that large.
        reserved = head.reserve_memory_for_loss(len(targets)) if targets.is_cpu else None
        hidden = self.hidden_states(examples)
        del reserved
        return head.loss(hidden, targets, objective)

    def _from_all_logits(
        self, examples: Sequence[Example], targets: Tensor, objective: TokenLoss | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        logits = self.read_padded(self.model, examples).float() / self.temperature
        needs_entropy = objective is not None and objective.needs_entropy
        distribution = logits.log_softmax(-1)
        logprobs, entropy = token_statistics(distribution, targets, needs_entropy)
        if objective is None:
            return logprobs.detach()
        loss = objective.loss(logprobs, entropy, slice(None))
        if objective.vocabulary_loss:
            loss = loss + objective.vocabulary_loss(slice(None), distribution)
        return loss, logprobs.detach()


class Teacher(Policy):
    """A frozen model whose whole next-token distributions are wanted, a few tokens at a time."""

    is_sharded = False

    def forward(  # type: ignore[override]
        self, examples: Sequence[Example], objective: TokenLoss | None = None, *, all_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor] | Logits:
        """With `all_logits`, it keeps only the hidden states, and computes logits as they are asked for."""
        if not all_logits:
            return super().forward(examples, objective)
        if not self.chunked_head:
            whole = self.read_padded(self.model, examples)
            return lambda span: whole[span].float() / self.temperature

        head = LmHead(self.model, self.compute_dtype, self.temperature)
        hidden = self.hidden_states(examples).to(head.weight.dtype)
        # FSDP2 takes the gathered weights away when this call returns.
        weight = head.weight.clone() if self.is_sharded else head.weight
        bias = None if head.linear.bias is None else head.linear.bias.clone()
        scaling = head.scaling

        def logits(span: slice) -> Tensor:
            products = float_product(hidden[span], weight.T)
            return scaling.logits_in_place(products if bias is None else products.add_(bias))

        return logits
