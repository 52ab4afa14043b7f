"""The `exact`, `format`, `length` and `env` rewards."""

import re
import unicodedata

from rlhf.chat.reasoning import after_reasoning, with_think_tags
from rlhf.rewards.base import Reward, Sample
from rlhf.rewards.conventions import FunctionSpec
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.math.answers import without_answer_tags
from rlhf.rewards.math.references import accepted_answers


class ExactReward(Reward):
    needs_answer = True

    def value(self, sample: Sample) -> float | None:
        accepted = accepted_answers(sample.answer)
        if not accepted:
            return None
        reply = after_reasoning(sample.completion.text) or ""
        given = without_answer_tags(reply).strip()
        # The 7 before a cut may be the start of 72. A completion that is the answer alone had a limit made to fit it.
        is_whole = sample.completion.finish_reason == "stop" or given == sample.completion.text.strip()
        if not is_whole and "</answer>" not in reply.rpartition("<answer>")[2]:
            return 0.0
        # An accented letter may be one character or two.
        given, *accepted = (unicodedata.normalize("NFC", text) for text in (given, *accepted))
        if self.config.ignore_case:
            return float(given.casefold() in map(str.casefold, accepted))
        return float(given in accepted)


class LengthReward(Reward):
    def value(self, sample: Sample) -> float:
        return -abs(sample.episode.length - self.config.target) / self.run.max_new_tokens


class EnvReward(Reward):
    def value(self, sample: Sample) -> float | None:
        rewards = [turn.reward for turn in sample.episode.turns if turn.reward is not None]
        return sum(rewards) if rewards else None


class FormatReward(FunctionReward):
    """Runs like a user's function, under a time limit, since a user's pattern can backtrack without end."""

    def function_spec(self) -> FunctionSpec:
        return FunctionSpec(f"{__name__}:matches_pattern", {"pattern": self.config.pattern}, input="text")


def matches_pattern(completions: list[str], pattern: str) -> list[float]:
    regex = re.compile(pattern, re.DOTALL)
    # A model that reasons in channels can meet a pattern that names its own markers, or one that asks for <think>.
    return [float(any(map(regex.search, {text, with_think_tags(text)}))) for text in completions]
