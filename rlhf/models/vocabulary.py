"""Tokens that a tokenizer has and its model's embeddings lack.

Published models have such tokens too, as Gemma 3 1B has one for pictures. So they are refused only where they are used.
"""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.errors import UserError


def require_embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sequences: Iterable[Sequence[int]], key: str
) -> None:
    """`sequences` are read only if the tokenizer has a token that the model lacks."""
    rows = len(model.get_input_embeddings().weight)
    if max(tokenizer.get_added_vocab().values(), default=0) < rows and len(tokenizer) <= rows:
        return
    for ids in sequences:
        token = max(ids, default=0)
        if token >= rows:
            raise UserError(
                f"{key}: the model would be given the token {tokenizer.convert_ids_to_tokens(token)!r}, whose "
                f"id is {token}, but it has only {rows} embeddings. It was added to the tokenizer and not to "
                "the model. Call `model.resize_token_embeddings(len(tokenizer))` and save the model again. LoRA does "
                "not train embeddings, so teach it the token with all weights first."
            )
