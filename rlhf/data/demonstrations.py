"""The data of `rlhf sft`: prompts with their completions, or whole conversations."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.config.supervised import DemonstrationsConfig
from rlhf.data.columns import missing_column
from rlhf.data.framing import Framing, as_reply, split_started_reply, table_template, text_or_messages
from rlhf.data.mixture import Examples, Mixture
from rlhf.data.prompts import CONVERSATION_COLUMNS, PROMPT_COLUMNS
from rlhf.data.rendering import Renderer
from rlhf.data.splits import Found, RowFormat, load_splits, report_dropped
from rlhf.data.table import Row, Table
from rlhf.data.template import placeholder_names
from rlhf.data.turns import Turn, TurnEncoder, follows
from rlhf.errors import UserError
from rlhf.types import Messages

logger = logging.getLogger(__name__)

ROLES = {
    "prompt": [name for name in PROMPT_COLUMNS if name not in CONVERSATION_COLUMNS],
    "completion": ("completion", "response", "output", "solution", "answer", "target", "reply", "chosen"),
    "messages": CONVERSATION_COLUMNS,
}


@dataclass
class Labelled:
    """Tokens to feed, of which the positions `read` are to predict `targets`."""

    ids: list[int]
    prompt_length: int
    read: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)


Demonstration = list[Labelled]
"""One sequence, unless the chat template writes a turn differently once it is in the past."""


class Demonstrations:
    def __init__(
        self, data: DemonstrationsConfig, tokenizer: Any, *, max_tokens: int, seed: int, template_kwargs: dict[str, Any]
    ) -> None:
        """Reads and checks every row."""
        renderer = Renderer(tokenizer, template_kwargs)
        self._data, self._max_tokens, self._chat = data, max_tokens, renderer.uses_chat(data.chat)
        self._encoder = TurnEncoder(tokenizer, renderer)
        self.longest = 0
        train, held_out = load_splits(
            data, RowFormat(ROLES, self._usable, placeholder_names(data.prompt_template or ""))
        )
        self.train = Mixture(train, seed, data.shuffle)
        self.eval = Mixture(held_out, 0, data.shuffle) if held_out else None
        self.stop_ids = sorted(self._encoder.stop_ids)

    def _usable(self, table: Table, found: Found) -> Examples[Demonstration]:
        self._choose_columns(table, found)
        template = table_template(self._data.prompt_template, table, found["prompt"] or found["messages"])
        framing, limit = Framing(template, self._data.system_prompt, self._chat), self._max_tokens
        rows, keys, empty, no_room, cut = [], [], [], [], []
        for index, row in enumerate(table):
            try:
                raw, turns = self._turns(row, found, framing)
            except UserError as error:
                raise UserError(f"{table.where(index)}: {error}") from None
            if not turns:
                empty.append(index)
                continue
            if not (sequences := label(turns, limit)):
                no_room.append(index)
                continue
            rows.append(index)
            keys.append(framing.key(raw, row))
            self.longest = max(self.longest, *(len(sequence.ids) for sequence in sequences))
            if any(len(turn.prompt) + len(turn.reply) > limit for turn in turns):
                cut.append(index)
        too_long = f"have no answer within {limit} tokens, the limit from data.max_tokens and the model's context"
        dropped = report_dropped(table, {"have no prompt or no answer": empty, too_long: no_room})
        if cut:
            logger.warning(
                "Rows that lose their end at %d tokens: %d (first: %s).", limit, len(cut), table.where(cut[0])
            )

        def build(index: int) -> Demonstration:
            return label(self._turns(table[index], found, framing)[1], limit)

        return Examples(table, build, np.array(rows), np.array(keys), dropped)

    def _choose_columns(self, table: Table, found: Found) -> None:
        """Leaves in `found` only what is read: the conversations if there are any, unless completions are meant."""
        if not found["completion"] and not found["messages"] and isinstance(table[0].get(found["prompt"] or ""), list):
            found.update(messages=found["prompt"], prompt=None)
        elif found["messages"] and not self._reads_completions(table, found):
            found.update(prompt=None, completion=None)
        else:
            found.update(prompt=found["prompt"] or found["messages"], messages=None)
            if not found["completion"]:
                raise missing_column(table, "completion")
            if not found["prompt"] and not self._data.prompt_template:
                raise missing_column(table, "prompt")

    def _reads_completions(self, table: Table, found: Found) -> bool:
        """Conversations that all wait for an answer are the prompts of a completion column."""
        if found.named & {"prompt", "completion"}:
            return True
        if "messages" in found.named or not found["completion"]:
            return False
        return all(_awaits_answer(row, found["messages"]) for row in table)

    def _turns(self, row: Row, found: Found, framing: Framing) -> tuple[str | Messages, list[Turn]]:
        """What the row asks, and the turns to learn."""
        answer = text_or_messages(row, found["messages"] or found["completion"])
        if not answer:
            return "", []
        if found["messages"] and isinstance(answer, str):
            raise UserError(f"{found['messages']!r} must be a list of messages, but is {answer!r:.60}.")
        raw = text_or_messages(row, found["prompt"])
        if isinstance(answer, list) and (found["messages"] or not follows(raw, answer)):
            messages = framing.apply(answer, row)
            return ("", []) if isinstance(messages, str) else (answer[:-1], self._encoder.replies(messages, 0))

        prompt = framing.apply(raw, row)
        if not prompt:
            return "", []
        if isinstance(answer, str) and (isinstance(prompt, str) or split_started_reply(prompt)[1]):
            return raw, [self._encoder.continuation(prompt, answer)]
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return raw, self._encoder.replies([*asked, *as_reply(answer)], len(asked))


def _awaits_answer(row: Row, column: str | None) -> bool:
    try:
        messages = text_or_messages(row, column)
    except UserError:  # Reading the row reports it, with its place.
        return True
    return isinstance(messages, str) or not messages or messages[-1]["role"] != "assistant"


def label(turns: list[Turn], max_tokens: int) -> Demonstration:
    """Turns share a sequence for as long as each one's prompt goes on from the turn before."""
    sequences: Demonstration = []
    for turn in turns:
        if not turn.prompt or not (reply := turn.reply[: max(max_tokens - len(turn.prompt), 0)]):
            continue
        if not sequences or turn.prompt[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(Labelled([], len(turn.prompt)))
        sequence = sequences[-1]
        sequence.ids = turn.prompt + reply[:-1]
        sequence.read += range(len(turn.prompt) - 1, len(sequence.ids))
        sequence.targets += reply
    return sequences
