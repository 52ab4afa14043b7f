"""A causal language model as the log-probabilities of given tokens."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from rlhf.kernels.logits import Softmax, token_statistics
from rlhf.kernels.transfer import to_device
from rlhf.models.backbone import Backbone
from rlhf.models.head import Head, TokenLoss
from rlhf.models.packing import Example


class Policy(Backbone):
    def __init__(self, model: PreTrainedModel, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.temperature = temperature
        self.chunked_head = False
        """Whether `Head` computes this model's logits. Otherwise the model does, all at once."""
        self.softmax = Softmax

    def forward(
        self, examples: Sequence[Example], objective: TokenLoss | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The targets' log-probabilities, flat and without gradient. With an objective: (its loss, those)."""
        targets = to_device([token for example in examples for token in example.targets], self.device)
        if self.chunked_head:
            return self._in_chunks(examples, targets, objective)
        return self._from_all_logits(examples, targets, objective)

    def _in_chunks(
        self, examples: Sequence[Example], targets: Tensor, objective: TokenLoss | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        head = Head(self.model, self.compute_dtype, self.temperature, self.softmax)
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
