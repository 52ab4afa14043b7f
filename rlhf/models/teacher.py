"""A frozen language model whose whole next-token distributions are wanted, a few tokens at a time."""

from collections.abc import Callable, Sequence

from torch import Tensor

from rlhf.kernels.logits import logits_in_place
from rlhf.kernels.products import float_product
from rlhf.models.head import Head, TokenLoss
from rlhf.models.packing import Example
from rlhf.models.policy import Policy

Logits = Callable[[slice], Tensor]
"""Some of a micro-batch's target tokens -> their logits over the temperature, [tokens, vocabulary] in float32."""


class Teacher(Policy):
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

        head = Head(self.model, self.compute_dtype)
        hidden = self.hidden_states(examples).to(head.weight.dtype)
        # FSDP2 takes the gathered weights away when this call returns.
        weight = head.weight.clone() if self.is_sharded else head.weight
        bias = None if head.linear.bias is None else head.linear.bias.clone()
        scaling = head.scaling

        def logits(span: slice) -> Tensor:
            products = float_product(hidden[span], weight.T)
            return logits_in_place(products if bias is None else products.add_(bias), scaling, self.temperature)

        return logits
