"""The tool of the `tools` workload, and the script that stands in for reading calls out of the model's text.

A small model seldom writes a call. So both trainers sample every turn to its limit, and are then told that it was one.
"""

import asyncio
import random
from importlib.resources import files
from pathlib import Path
from typing import Any

MOST_SECONDS = 2.0
MAX_TOKENS = 256
"""After the prompt. No episode reaches it."""
RESULT = "48 clips"
OBSERVATION = f"<|im_start|>user\n<tool_response>\n{RESULT}\n</tool_response><|im_end|>\n<|im_start|>assistant"
"""Turns are counted by the whole of it. The model imitates its parts, but it is longer than a turn."""


def chat_template_file() -> Path:
    """Qwen 2.5's, which has SmolLM2's control tokens and knows tools. TRL refuses SmolLM2's own."""
    return Path(str(files("trl")), "chat_templates/qwen2_5.jinja")


async def look_up(seconds: float) -> str:
    """Looks up the next fact.

    Args:
        seconds: How long to search.
    """
    await asyncio.sleep(seconds)
    return RESULT


class Script:
    """Every turn but the last makes one call. The calls of a turn take the same times in both trainers."""

    def __init__(self, turns: int) -> None:
        self._delays = [random.Random(turn) for turn in range(turns - 1)]

    def reply(self, context: str, text: str) -> dict[str, Any]:
        turn = context.count(OBSERVATION)
        if turn == len(self._delays):
            return {"role": "assistant", "content": text}
        function = {"name": look_up.__name__, "arguments": {"seconds": self._delays[turn].uniform(0, MOST_SECONDS)}}
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
