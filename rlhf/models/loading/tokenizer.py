"""A model's tokenizer and chat template, and the check that the model has an embedding for each token."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.models.loading.source import Source


def load_tokenizer(source: Source, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    """`chat_template` is Jinja text, a file holding it, or a model to take it from."""
    folder = Path(source.location)
    has_own = not folder.is_dir() or (folder / "tokenizer_config.json").exists()
    tokenizer = (source if has_own else source.base()).load(transformers.AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{source.key}: {source.name!r} has no tokenizer. Save one there with save_pretrained.")
    if chat_template is not None:
        tokenizer.chat_template = _read_chat_template(chat_template)
    elif not tokenizer.chat_template and (processors_own := source.base().file("chat_template.json")):
        tokenizer.chat_template = json.loads(Path(processors_own).read_bytes())["chat_template"]
    return tokenizer


def _read_chat_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    if os.path.isfile(setting):
        try:
            return Path(setting).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"model.chat_template: {setting} is not in UTF-8. Save it in that encoding.") from None
    template = Source("model.chat_template", setting).load(transformers.AutoTokenizer).chat_template
    if not template:
        raise UserError(f"model.chat_template: {setting!r} has none. Give a chat model or a Jinja file.")
    return template


def require_embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sequences: Iterable[Sequence[int]], key: str
) -> None:
    """Published tokenizers have tokens that their models lack, as Gemma 3 1B's has one for pictures.

    So those are refused only where they are used, and `sequences` are read only if there are any.
    """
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
