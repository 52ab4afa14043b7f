"""The data of `rlhf rm`: a prompt with a chosen and a rejected answer, or two transcripts that start alike."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.config.supervised import PairsConfig
from rlhf.data.columns import missing_column
from rlhf.data.framing import Framing, split_started_reply, text_or_messages
from rlhf.data.mixture import Examples, Mixture
from rlhf.data.prompts import PROMPT_COLUMNS
from rlhf.data.rendering import Renderer
from rlhf.data.scoring_text import ScoringFormat, ScoringText, default_separator, flat
from rlhf.data.splits import Found, RowFormat, load_splits, report_dropped
from rlhf.data.table import Table
from rlhf.data.template import placeholder_names
from rlhf.data.turns import follows
from rlhf.errors import UserError
from rlhf.types import Messages

logger = logging.getLogger(__name__)

ROLES = {
    "prompt": [name for name in PROMPT_COLUMNS if name != "text"],
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "winner"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "dispreferred", "loser"),
}
Content = str | Messages


@dataclass(frozen=True)
class Pair:
    """Of each two, the chosen answer's comes first."""

    prompt: Content
    answers: tuple[str, str]
    ids: tuple[list[int], list[int]]
    was_cut: bool
    key: int


class Pairs:
    def __init__(
        self, data: PairsConfig, tokenizer: Any, *, max_tokens: int, seed: int, template_kwargs: dict[str, Any]
    ) -> None:
        """Reads and checks every row."""
        self._data, self._tokenizer, self._template_kwargs = data, tokenizer, template_kwargs
        self._max_tokens, self.longest = max_tokens, 0
        self.text: ScoringText
        train, held_out = load_splits(
            data, RowFormat(ROLES, self._usable, placeholder_names(data.prompt_template or ""))
        )
        self.train = Mixture(train, seed, data.shuffle)
        self.eval = Mixture(held_out, 0, data.shuffle) if held_out else None

    def _usable(self, table: Table, found: Found) -> Examples[Pair]:
        for role in ("chosen", "rejected"):
            if not found[role]:
                raise missing_column(table, role)
        if not hasattr(self, "text"):  # A model has one format, so the first source decides it.
            self.text = ScoringText(self._tokenizer, self._format(table, found))
        # The template calls a transcript's shared start {prompt}.
        framing = self.text.format.framing(table, found["prompt"] or "prompt")
        rows, keys, empty, equal, equal_once_cut, cut = [], [], [], [], [], []
        unprompted, repeating = [], []
        for index in range(len(table)):
            pair = self._pair(table, index, found, framing)
            if pair is None:
                empty.append(index)
            elif pair.ids[0] == pair.ids[1] and pair.was_cut and pair.answers[0] != pair.answers[1]:
                equal_once_cut.append(index)
            elif pair.ids[0] == pair.ids[1]:
                equal.append(index)
            else:
                rows.append(index)
                keys.append(pair.key)
                cut += [index] * pair.was_cut
                unprompted += [index] * (not pair.prompt)
                repeating += [index] * _repeats_prompt(pair)
                self.longest = max(self.longest, *map(len, pair.ids))
        limit = f"{self._max_tokens} tokens, the limit from data.max_tokens and the model's context"
        reasons = {
            "lack an answer": empty,
            "have equal answers": equal,
            f"are equal once cut to {limit}": equal_once_cut,
        }
        dropped = report_dropped(table, reasons)
        if cut:
            logger.warning("Pairs that lose their start at %s: %d (first: %s).", limit, len(cut), table.where(cut[0]))
        if unprompted and (found["prompt"] or not self._has_prompts(found)):  # Or else the template makes the prompts.
            logger.warning(
                "Pairs with no prompt, whose answers are scored alone: %d (first: %s). If a column holds it, name that "
                "with data.prompt_column.",
                *(len(unprompted), table.where(unprompted[0])),
            )
        if len(repeating) > len(rows) / 2:
            logger.warning(
                "Pairs whose answers start with their prompt, which is then read twice: %d (first: %s). If they are "
                "whole texts, remove the prompt column.",
                *(len(repeating), table.where(repeating[0])),
            )

        def build(index: int) -> Pair:
            pair = self._pair(table, index, found, framing)
            assert pair
            return pair

        return Examples(table, build, np.array(rows), np.array(keys), dropped)

    def _format(self, table: Table, found: Found) -> ScoringFormat:
        data = self._data
        prompt = next((parts[0] for index in range(len(table)) if (parts := self._read(table, index, found))), "")
        # Whole transcripts as text are formatted already.
        is_formatted = data.chat == "auto" and isinstance(prompt, str) and not self._has_prompts(found)
        return ScoringFormat(
            chat=Renderer(self._tokenizer).uses_chat(data.chat) and not is_formatted,
            max_tokens=self._max_tokens,
            separator=default_separator(prompt) if data.separator is None else data.separator,
            template_kwargs=self._template_kwargs,
            prompt_template=data.prompt_template,
            prompt_column=found["prompt"],
            system_prompt=data.system_prompt,
        )

    def _pair(self, table: Table, index: int, found: Found, framing: Framing) -> Pair | None:
        if not (parts := self._read(table, index, found)):
            return None
        raw, chosen, rejected = parts
        try:
            prompt = raw if raw == [] else framing.apply(raw, table[index])
            (first, first_cut), (second, second_cut) = (self.text.encode(prompt, one) for one in (chosen, rejected))
        except UserError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
        # Pairs with no prompt are not all about one thing.
        key = framing.key(raw if prompt else flat(chosen), table[index])
        return Pair(raw, (flat(chosen), flat(rejected)), (first, second), first_cut or second_cut, key)

    def _has_prompts(self, found: Found) -> bool:
        """In a column, or put together from several by the template."""
        template = self._data.prompt_template
        return bool(found["prompt"] or (template and "prompt" not in placeholder_names(template)))

    def _read(self, table: Table, index: int, found: Found) -> tuple[Content, Content, Content] | None:
        """The prompt and the two answers, or None if an answer is missing."""
        row = table[index]
        try:
            prompt, chosen, rejected = (text_or_messages(row, found[role]) for role in ROLES)
        except UserError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
        if not chosen or not rejected:
            return None
        if isinstance(chosen, str) and isinstance(rejected, str):
            if not self._has_prompts(found):
                return _split_texts(chosen, rejected)
            prompt, started = split_started_reply(prompt)
            return prompt, started + chosen, started + rejected
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise UserError(
                f"{table.where(index)}: one answer is text and the other is messages. Give both in one form."
            )
        if follows(prompt, chosen) and self._has_prompts(found):
            return prompt, chosen, rejected
        shared = common_length(chosen[:-1], rejected[:-1])  # Whole conversations make a prompt column redundant.
        return chosen[:shared], chosen[shared:], rejected[shared:]


def _repeats_prompt(pair: Pair) -> bool:
    prompt = flat(pair.prompt).strip()
    return bool(prompt) and all(answer.lstrip().startswith(prompt) for answer in pair.answers)


def _split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Answers often open alike, so the prompt ends at the last speaker's name if there is one, and else at a word."""
    shared = chosen[: common_length(chosen, rejected)]
    ends = [match.end() for match in re.finditer(r"\nAssistant:", shared)]
    end = max(ends or [match.start() for match in re.finditer(r"\s+", shared)], default=0)
    return chosen[:end], chosen[end:], rejected[end:]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
