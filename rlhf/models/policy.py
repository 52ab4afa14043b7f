"""A causal language model as the log-probabilities of given tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlhf.kernels.softmax import Softmax, token_statistics
from rlhf.kernels.transfer import to_device
from rlhf.models.backbone import Backbone
from rlhf.models.head import Head, TokenLoss
from rlhf.models.packing import Example


class Policy(Backbone):
    def __init__(self, model: Any, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.temperature = temperature
        self.chunked_head = False
        self.softmax = Softmax

    def forward(self, examples: Sequence[Example], objective: TokenLoss | None = None) -> Any:
        """The targets' log-probabilities, flat and without gradient. With an objective: (its loss, those)."""
        targets = to_device([token for example in examples for token in example.targets], self.device)
        if self.chunked_head:
            head = Head(self.model, self.compute_dtype, self.temperature, self.softmax)
            # Held while the body runs, whose activations would leave a CPU's heap without gaps that large.
            room = head.room_for_loss(len(targets)) if objective and targets.is_cpu else None
            hidden = self.hidden_states(examples)
            del room
            return head.loss(hidden, targets, objective) if objective else head.statistics(hidden, targets)[0]

        logits: Tensor = self.read_padded(self.model, examples).float() / self.temperature
        logprobs, entropy = token_statistics(
            logits.log_softmax(-1), targets, bool(objective and objective.needs_entropy)
        )
        return (objective.loss(logprobs, entropy, slice(None)), logprobs.detach()) if objective else logprobs.detach()
