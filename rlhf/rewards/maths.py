"""The `math` source: 1 for the right final answer, else 0."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rlhf.rewards.answers import accepted_answers, final_answer, quick_verdict, reference_answers
from rlhf.rewards.choices import chosen_letter, reference_choice
from rlhf.rewards.numbers import plain_number, without_approximations
from rlhf.rewards.reasoning import after_reasoning
from rlhf.rewards.scorer import Failure, Outcome, Pending, Sample, Scorer
from rlhf.rewards.worker import Worker

Pair = tuple[str, str]
"""An answer and its reference."""


class MathScorer(Scorer):
    starts = "whole_batch"

    def __init__(self, key: str, require_stop: bool, timeout: float) -> None:
        self._require_stop = require_stop
        # Never started while all answers are plain numbers.
        self._algebra: Worker[Pair, bool] = Worker(key, load_algebra, timeout)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=key)
        self._compared: dict[Pair, bool | Failure] = {}

    def submit(self, samples: list[Sample]) -> Pending:
        return self._thread.submit(self._score, samples).result

    def close(self) -> None:
        self._algebra.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._algebra.close()

    def _score(self, samples: list[Sample]) -> list[Outcome]:
        self._compared.clear()
        return [self._outcome(sample) for sample in samples]

    def _outcome(self, sample: Sample) -> Outcome:
        references = [reading for text in accepted_answers(sample.answer) for reading in reference_answers(text)]
        if not references:
            return Outcome(None, {"timed_out": 0.0})

        reply = after_reasoning(sample.completion.text)
        was_cut = sample.episode.finish_reason != "stop"
        if reply is None or (self._require_stop and was_cut):
            return Outcome(0.0, {"timed_out": 0.0})

        readings = {reply, without_approximations(reply)}
        verdicts = [self._verdict(reading, reference) for reading in readings for reference in references]
        # An answer that cannot be checked is wrong. Left unscored, it would be a way to dodge a low score.
        gave_up = any(isinstance(verdict, Failure) for verdict in verdicts)
        return Outcome(float(True in verdicts), {"timed_out": float(gave_up)})

    def _verdict(self, reply: str, reference: str) -> bool | Failure:
        choice = reference_choice(reference)
        if choice:
            letter, option_text = choice
            chosen = chosen_letter(reply)
            if chosen is not None:
                return chosen == letter
            # The reply may give the option's text in place of its letter, or the letter may be a variable.
            reference = option_text or reference

        answer = final_answer(reply, numeric=plain_number(reference) is not None)
        if answer is None:
            return False
        pair = (answer, reference)
        if pair not in self._compared:
            verdict = quick_verdict(answer, reference)
            self._compared[pair] = self._algebra.ask(pair) if verdict is None else verdict
        return self._compared[pair]


def load_algebra() -> Callable[[Pair], bool]:
    """Runs in the worker, whose time limit replaces math-verify's own: an alarm cannot stop arithmetic in C."""
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # LaTeX only: the parser for plain expressions hands them to Python's eval.
    latex = math_verify.LatexExtractionConfig(boxed_match_priority=0)

    def parse(text: str) -> list[object]:
        formula = text.replace("\\$", "").replace("$", "").replace("**", "^")
        return math_verify.parse(f"\\boxed{{{formula}}}", [latex], extraction_mode="first_match", parsing_timeout=None)

    def are_equal(pair: Pair) -> bool:
        answer, reference = pair
        return bool(math_verify.verify(parse(reference), parse(answer), timeout_seconds=None))

    are_equal(("x + 1", "1 + x"))  # The first use compiles the grammar, which should not count against an answer.
    return are_equal
