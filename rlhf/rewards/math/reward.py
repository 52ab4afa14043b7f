"""The `math` reward: 1 for the right final answer, else 0."""

import re

from rlhf.chat.reasoning import after_reasoning
from rlhf.config.schema.rewards import MathSource
from rlhf.rewards.base import Pending, Reward, RewardContext, RewardResult, Sample, as_text
from rlhf.rewards.math.algebra import Pair, load_algebra
from rlhf.rewards.math.answers import (
    final_answer,
    finished_marks,
    later_final_number,
    marked_answer,
    quick_verdict,
    with_whole_values,
)
from rlhf.rewards.math.choices import chosen_letter, reference_choice
from rlhf.rewards.math.numbers import plain_characters, plain_number, with_scale_words, without_approximations
from rlhf.rewards.math.references import accepted_answers, contradicts, reference_answers
from rlhf.rewards.math.units import SCALE
from rlhf.workers.failure import Failure
from rlhf.workers.process import FunctionWorker

_ASKS_FOR_A_SCALE = re.compile(rf"\b(?:how many|number of|in) ({SCALE})", re.IGNORECASE)
_ASKS_FOR_A_BASE = re.compile(r"\bbase[ -]\$?(\d+)")
_ASKS_FOR_A_BOUND = re.compile(
    r"\b(?:least|most|minim|maxim|fewest|smallest|largest|greatest|lowest|highest|shortest|longest"
    r"|need|must|should|requir|necessar|enough|ha(?:ve|s) to|can\b|could)",
    re.IGNORECASE,
)
_BOUND = re.compile(r"\b[Aa]t (?:least|most)\b")


class MathReward(Reward):
    starts = "whole_batch"
    needs_answer = True

    def __init__(self, key: str, config: MathSource, run: RewardContext) -> None:
        super().__init__(key, config, run)
        self._algebra = FunctionWorker(key, load_algebra, config.timeout)  # Plain numbers never start it.
        self._compared: dict[Pair, bool | Failure] = {}

    def submit(self, samples: list[Sample]) -> Pending:
        return self._algebra.background.submit(self.score, samples).result

    def score(self, samples: list[Sample]) -> list[RewardResult]:
        self._compared.clear()
        return [self._result(sample) for sample in samples]

    def close(self) -> None:
        self._algebra.close()

    def _result(self, sample: Sample) -> RewardResult:
        accepted = accepted_answers(sample.answer)
        if not accepted:
            return RewardResult(None, {"timed_out": 0.0})

        reply = after_reasoning(sample.completion.text)
        was_cut = sample.episode.finish_reason != "stop"
        if reply is None or (self.config.require_stop and was_cut):
            return RewardResult(0.0, {"timed_out": 0.0})

        reply, question = plain_characters(reply), as_text(sample.prompt.raw)
        accepted = [text for text in accepted if not contradicts(reply, plain_characters(text))]
        references = [reading for text in accepted for reading in reference_answers(text)]
        if all(map(plain_number, references)):
            reply = with_scale_words(reply, " ".join([question, *references]))
            if not _ASKS_FOR_A_BOUND.search(question):  # "At least 3" does answer "How many buses are needed?".
                reply = _BOUND.sub("more than", reply)  # A number that follows these words is no answer.
        reply = with_whole_values(reply)
        if was_cut:
            reply = _before_the_cut(reply)
        readings = {reply, without_approximations(reply), _in_the_terms_of(question, reply)}
        verdicts = [self._verdict(reading, reference) for reading in readings for reference in references]
        # An answer that cannot be checked is wrong. Left unscored, it would be a way to dodge a low score.
        gave_up = any(isinstance(verdict, Failure) for verdict in verdicts)
        return RewardResult(float(True in verdicts), {"timed_out": float(gave_up)})

    def _verdict(self, reply: str, reference: str) -> bool | Failure:
        choice = reference_choice(reference)
        if choice:
            letter, option_text = choice
            chosen = chosen_letter(reply)
            if chosen is not None:
                return chosen == letter
            # The reply may give the option's text in place of its letter, or the letter may be a variable.
            reference = option_text or reference

        answer = final_answer(reply, reference)
        if answer is None:
            return False
        pair = (answer, reference)
        if pair not in self._compared:
            verdict = quick_verdict(answer, reference)
            self._compared[pair] = self._algebra.ask(pair) if verdict is None else verdict
        return self._compared[pair]


def _before_the_cut(reply: str) -> str:
    """Only a marked answer counts in a cut reply: its last number is wherever the cut happened to fall."""
    finished = finished_marks(reply)
    marked = marked_answer(finished)
    if marked is None:
        return ""
    later = later_final_number(reply, marked)
    is_overruled = later is not None and plain_number(later) != plain_number(marked)
    return "" if is_overruled else finished


def _in_the_terms_of(question: str, reply: str) -> str:
    """Asked "how many dozen?", a reply of 7 dozen means 7. Asked for base 2, a reply of 101_2 means 101."""
    for scale in set(_ASKS_FOR_A_SCALE.findall(question)):
        reply = re.sub(rf"\b{scale.removesuffix('s')}s?\b", "units", reply, flags=re.IGNORECASE)
    for base in set(_ASKS_FOR_A_BASE.findall(question)):
        reply = re.sub(rf"(?<=\d)_(?:{base}(?!\d)|\{{{base}\}})", "", reply)
    return reply
