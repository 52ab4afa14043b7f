"""`Renderer.for_episodes`, under the names that its callers still use."""

from collections.abc import Mapping
from typing import Any

from rlhf.chat.renderer import Renderer

THOUGHT_TAG_TOKENS = 16


class ChatFormat:
    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, object] | None = None, **keys: Any) -> None:
        self._renderer = Renderer.for_episodes(tokenizer, template_kwargs, **keys)
        self.prompt = self._renderer.episode_prompt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)
