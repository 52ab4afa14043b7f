"""The real chat templates that TRL's package ships, each on a tokenizer of bytes with that template's tags."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken

from tests.support.tiny import tiny_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|<\uff5c[^\uff5c]+\uff5c>"
_ORDINARY = r"</?(?:think|tool_call|tool_response)>"  # As Qwen's, these are added tokens but not special ones.
_UNWRITTEN = ["<|python_tag|>", "<|constrain|>"]


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, template), *_UNWRITTEN}), special_tokens=True)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(re.findall(_ORDINARY, template)))])
    return tokenizer


@functools.cache
def real_tokenizer(name):
    return tokenizer_with((FOLDER / f"{name}.jinja").read_text())
