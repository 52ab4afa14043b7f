"""The keys of `rlhf chat`. The text beneath a field is its entry in `--help` and docs/keys.md."""

from dataclasses import dataclass, field
from typing import Literal

from rlhf.config.inference import InferenceConfig


@dataclass
class TypedPromptConfig:
    prompt_template: str | None = None
    """Text to wrap what you type in, with `{prompt}` in its place."""
    system_prompt: str | None = None
    """A system message. Without a chat template, it is a paragraph before the prompt."""
    chat: Literal["auto"] | bool = "auto"
    """Whether what you type is a message of a conversation, or text to continue. With `auto` it is a message if the
    tokenizer has a chat template."""


@dataclass
class ChatConfig(InferenceConfig):
    """`rlhf chat`."""

    data: TypedPromptConfig = field(default_factory=TypedPromptConfig)
