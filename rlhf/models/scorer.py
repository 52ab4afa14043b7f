"""A model with a small head: a critic, a reward model or a classifier."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.models.backbone import Backbone
from rlhf.models.packing import Example
from rlhf.types import ModelInput


class Scorer(Backbone):
    @property
    def is_decoder(self) -> bool:
        """Decoders score any position with one linear layer. Encoders pool in their own ways."""
        return isinstance(getattr(self.model, "score", None), nn.Linear)

    def scoring_example(self, ids: list[int], shared: int = 0) -> Example:
        """The example that scores `ids` as transformers would: at the last token that is not the pad token."""
        pad_id = getattr(self.text_config, "pad_token_id", None)
        last = len(ids) - 1
        while last > 0 and ids[last] == pad_id:
            last -= 1
        return Example(ModelInput(ids[:shared]), ids[shared:], read=[max(last, 0)])

    def forward(self, examples: Sequence[Example]) -> Tensor:
        """[read positions, labels] in float32."""
        if not self.is_decoder:
            return self.run_padded(self.model, examples).float()
        head = self.model.score
        bias = None if head.bias is None else head.bias.float()
        return F.linear(self.hidden_states(examples).float(), head.weight.float(), bias)
