"""What a completion gets when it makes its own reward or environment fail."""

from dataclasses import replace

import pytest
import torch

from rlhf.commands.generate import kept_lines
from rlhf.config.schema.algo import AlgoConfig, EstimatorConfig, KlConfig
from rlhf.config.schema.rewards import FunctionSource, HttpSource, JudgeSource
from rlhf.evaluation.scorecard import scorecard
from rlhf.rewards.manager import fill_from_batch
from rlhf.training.rl.advantages import compute_advantages, load_estimator
from rlhf.training.rl.batch import Batch
from tests.rewards.helpers import group, rewards, says, score, totals


def number(completions, **_):
    return [None if text == "none" else float(text) for text in completions]


def length(completions, **_):
    return [100.0 * len(text) for text in completions]


def scored(*groups, functions=(number,), **settings):
    sources = {function.__name__: FunctionSource(in_process=True) for function in functions}
    with rewards(sources, {function.__name__: function for function in functions}, **settings) as built:
        return [(one, score(built, one)) for one in groups]


def totals_of(groups):
    return [[one.total for one in scores] for _, scores in groups]


def advantages(groups, name, **settings):
    estimator = EstimatorConfig(name, needs_groups=name not in ("ppo", "reinforce_pp"))
    algo = AlgoConfig(estimator=estimator, kl=KlConfig(coef=0), **settings)
    batch = Batch.of([one for one, _ in groups])
    batch = replace(batch, values=torch.zeros_like(batch.old))
    return compute_advantages(load_estimator(estimator), batch, groups, algo, 0).advantages


def test_it_gets_the_lowest_score_of_its_own_group():
    groups = group(0, ["1", "-2", "oops", "nan", "none"]), group(1, ["-9", "3"]), group(2, ["oops", "none"])
    assert totals_of(scored(*groups)) == [[1, -2, -2, -2, None], [-9, 3], [None, None]]
    assert totals_of(scored(*groups, failed="unscored"))[0] == [1, -2, None, None, None]


def test_rewards_for_tokens_count_towards_the_lowest_score():
    def per_token(completions, **_):
        return [[-float(text)] * (len(text) + 1) for text in completions]

    [(_, scores)] = scored(group(0, ["1", "3", "x"]), functions=(per_token,))
    assert [one.total + sum(one.per_token or ()) for one in scores] == [-2, -6, -6]


def test_in_a_group_of_one_it_gets_the_lowest_score_of_the_batch():
    groups = scored(*(group(draw, [text]) for draw, text in enumerate(["4", "oops", "2", "none"])))
    filled = fill_from_batch({one.draw: scores for one, scores in groups})
    assert [one.total for [one] in filled.values()] == [4, 2, 2, None]


def test_an_environment_that_fails_before_the_first_turn_is_not_the_policys_fault():
    played = group(0, ["1", "0.5", "9", "9"])
    played.episodes[2] = replace(played.episodes[2], finish_reason="env_error")
    played.episodes[3] = replace(played.episodes[3], finish_reason="env_error", turns=[])
    assert totals_of(scored(played)) == [[1, 0.5, 0.5, None]]
    assert totals_of(scored(played, failed="unscored")) == [[1, 0.5, None, None]]


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("name", ["grpo", "rloo", "maxrl", "gdpo", "ppo", "reinforce_pp"])
def test_its_advantage_is_that_of_the_worst_answer_and_never_above_zero(name, whiten):
    def batch(third):  # The first group's worst is far above the batch's mean.
        return scored(group(0, ["9", "8", third]), group(1, ["0", "1", "0"]), functions=(number, length))

    expected = advantages(batch("8"), name, whiten=whiten)
    assert (expected[2].max() > 0) == (name in ("ppo", "reinforce_pp"))
    expected[2] = expected[2].clamp(max=0)
    assert torch.equal(advantages(batch("x"), name, whiten=whiten), expected)


def test_it_does_not_pass_and_is_not_kept_where_all_the_others_are_right():
    [(played, scores)] = groups = scored(group(0, ["oops", "1"]))
    assert scorecard([groups], None, pass_score=1)["model"]["pass@1"]["mean"] == 0.5
    assert [line["completion"] for line in kept_lines(played, scores, {}, "best", 1)] == ["1"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (says("", "content_filter"), 0.2),
        ((400, {}, {"error": {"code": "content_filter"}}), 0.2),
        ({"error": {"code": 403, "message": "Your input was flagged."}}, 0.2),
        (says("Score: 1 or 9"), 0.2),
        ((500, {}, "It crashed."), 0.2),
        ((403, {}, "The key was revoked."), None),
        ((402, {}, "No credit."), None),
        ((429, {"Retry-After": "86400"}, ""), None),
    ],
)
def test_a_judges_failure_is_the_completions_or_the_servers(server, reply, expected):
    def answer(body):
        completion = body["messages"][0]["content"][-1]
        return reply if completion == "x" else says(completion)

    server.answer = answer
    source = JudgeSource(url=server.url, model="m", template="{prompt}{completion}", retries=1)
    with rewards({"judge": source}) as built:
        assert totals(built, group(0, "72x")) == [0.7, 0.2, expected]


def test_a_completion_that_upsets_a_reward_server_does_not_void_its_group(server):
    def answer(body):  # It may be sent the trial again, to see whether it is up.
        return (500, {}, "") if "x" in body["completions"] else [len(text) for text in body["completions"]]

    server.answer = answer
    with rewards({"api": HttpSource(url=server.url, retries=1)}) as built:
        assert totals(built, group(0, ["seven..", "2.", "x"])) == [7, 2, 2]
