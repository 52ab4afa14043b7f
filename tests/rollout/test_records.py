"""The variety of a batch's text."""

import pytest

from rlhf.rollout.records import rollout_metrics
from rlhf.types import Completion, Episode, Group, Prompt, Score


def variety(*completions):
    prompt = Prompt("a", "a", "a", [1])
    episodes = [Episode.of(prompt, Completion(ids, [0.0] * len(ids), 0.0, "stop")) for ids in completions]
    scores = [Score(0.0, {})] * len(episodes)
    return rollout_metrics([(Group(0, prompt, episodes), scores)]).get("completion/variety")


@pytest.mark.parametrize(
    ("completions", "expected"),
    [
        ([[1, 2, 3], [3, 2, 1]], 1.0),
        ([[1, 2, 3], [1, 2, 3]], 0.5),
        ([[7, 7, 7, 7, 7]], 0.25),
        ([[1], [2]], None),
    ],
    ids=["all new", "copies of each other", "one word again and again", "no pairs"],
)
def test_variety_is_the_share_of_distinct_token_pairs(completions, expected):
    assert variety(*completions) == expected
