import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from rlhf.algo.discounting import discounted_sum
from rlhf.config.schema.algo import EstimatorConfig
from scripts.bench.training.estimators import NAMES, slow_advantages
from tests.algo.batches import advantages_of, assert_near, batch_of, built_in, random_batch

CRITIC_FREE = ["rloo", "grpo", "reinforce_pp"]
VALUES = [0.1, 0.2, 0.4, 0.7, 0.9]
GAE = [0.813676, 0.751237, 0.58025, 0.295, 0.1]


def test_gae_worked_example():
    estimate = built_in("ppo")(batch_of([1], tokens=5, values=torch.tensor([VALUES])), EstimatorConfig(lam=0.95))
    assert_near(estimate.advantages[0], GAE, 1e-6)
    assert_near(estimate.returns[0], [0.913676, 0.951237, 0.98025, 0.995, 1.0], 1e-6)


def test_by_default_an_untrained_critic_does_not_favour_the_shorter_of_two_equal_answers():
    mask = torch.arange(200) < torch.tensor([[5], [200]])
    advantages = advantages_of("ppo", batch_of([1, 1], tokens=200, mask=mask, values=torch.zeros(2, 200)))
    assert_near(advantages[mask], [1.0] * 205)


@pytest.mark.parametrize(
    ("name", "scores", "groups", "settings", "expected"),
    [
        ("rloo", [1, 0, 0, 1], None, {}, [2 / 3, -2 / 3, -2 / 3, 2 / 3]),
        ("rloo", [1, 0, None, 1], None, {}, [0.5, -1, 0, 0.5]),
        ("grpo", [1, 0.8, 0], None, {"std_correction": 0}, [0.9258, 0.4629, -1.3887]),
        ("grpo", [1, 0.8, 0], None, {}, [0.7559, 0.3780, -1.1339]),
        ("grpo", [0.5, 0.8, 0.6, 0.9], None, {"std_correction": 0}, [-1.2649, 0.6325, -0.6325, 1.2649]),
        ("grpo", [1, 0.8, 0], None, {"normalize": False}, [0.4, 0.2, -0.6]),
        ("grpo", [1, 0, 3, 2], [0, 0, 1, 1], {}, [0.7071, -0.7071, 0.7071, -0.7071]),
        ("reinforce_pp", [1, 0, 3, 2], [0, 0, 1, 1], {}, [-0.3873, -1.1619, 1.1619, 0.3873]),
        ("reinforce_pp", [1, 0, 3, 2], [0, 0, 1, 1], {"normalize": False}, [-0.5, -1.5, 1.5, 0.5]),
        ("maxrl", [1, 0, 0, 0], None, {}, [3, -1, -1, -1]),
        ("maxrl", [1, None, 0, 0, 0, -1, -3], [0, 0, 0, 1, 1, 2, 2], {}, [1, 0, -1, 0, 0, 1, -1]),
        ("maxrl", [1, -1, -1, -1], None, {}, [3, -1, -1, -1]),
        ("maxrl", [1, -0.999, None, None], [0, 0, 0, 1], {}, [1, -1, 0, 0]),
        ("maxrl", [2, -1, -1, -3], [0, 0, 1, 1], {"shift_negative": False}, [3, -3, 0, 0]),
        ("grpo", [1, 10, 20], None, {}, [-0.9820, -0.0351, 1.0171]),
    ],
)
def test_worked_examples(name, scores, groups, settings, expected):
    advantages = advantages_of(name, batch_of(scores, groups, tokens=3), **settings)
    assert_near(advantages, [[value] * 3 for value in expected])


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_the_slow_loop(name):
    for seed in range(100):
        pick = random.Random(seed).choice
        settings = EstimatorConfig(
            gamma=pick([1.0, 0.9, 0.0]),
            lam=pick([1.0, 0.95, 0.0]),
            eps=pick([0.0, 1e-8, 0.1]),
            std_correction=pick([0, 1]),
            normalize=pick([True, False]),
        )
        batch = random_batch(seed)
        assert_near(built_in(name)(batch, settings).advantages, slow_advantages(name, batch, settings), 1e-5)


def test_returns_are_advantages_plus_values_and_at_lambda_one_the_reward_to_go():
    for seed in range(10):
        batch = random_batch(seed)
        estimate = built_in("ppo")(batch, EstimatorConfig(gamma=0.9, lam=1.0))
        assert_near(estimate.returns, (estimate.advantages + batch.values).where(batch.trained, 0))
        assert_near(estimate.returns, batch.reward_to_go(batch.scores, 0.9))


@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_completions_does_not_matter(name):
    batch = random_batch(3)
    order = torch.randperm(len(batch.scores))
    fields = ["scores", "scored", "groups", "mask", "token_rewards", "values"]
    shuffled = replace(batch, **{field: getattr(batch, field)[order] for field in fields})
    assert not order.equal(order.sort().values)
    assert_near(advantages_of(name, shuffled), advantages_of(name, batch)[order], 1e-6)


@pytest.mark.parametrize("name", ["rloo", "grpo"])
def test_a_baseline_never_mixes_groups(name):
    alone = advantages_of(name, batch_of([1, 0, 0.5]))
    interleaved = advantages_of(name, batch_of([90, 1, -70, 0, 0.5, 30], groups=[4, 9, 4, 9, 9, 2]))
    assert interleaved[[1, 3, 4]].equal(alone)


@pytest.mark.parametrize("name", CRITIC_FREE)
@pytest.mark.parametrize("settings", [{}, {"eps": 0.0}, {"normalize": False}])
@pytest.mark.parametrize("scores", [[0.35] * 8, [-0.1] * 7, [0.35, None, 0.35, 0.35]])
def test_equal_scores_give_exact_zeros(name, settings, scores):
    assert not advantages_of(name, batch_of(scores), **settings).any()


@pytest.mark.parametrize("name", CRITIC_FREE)
def test_token_rewards_enter_no_baseline(name):
    batch = batch_of([0.35, 0.35], tokens=2, token_rewards=torch.tensor([[-0.1, -0.2], [0.0, 0.5]]))
    assert_near(advantages_of(name, batch), [[-0.3, -0.2], [0.5, 0.5]], 1e-7)


@pytest.mark.parametrize(("name", "expected"), [("rloo", 0.0), ("grpo", 0.0), ("reinforce_pp", -0.1)])
def test_the_only_scored_completion(name, expected):
    batch = batch_of([5, None], token_rewards=torch.full((2, 1), -0.1))
    assert_near(advantages_of(name, batch), [[expected], [0]], 1e-7)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_with_nothing_scored(name):
    batch = batch_of([None, None], token_rewards=torch.ones(2, 1), values=torch.ones(2, 1))
    assert not advantages_of(name, batch).any()


def test_huge_scores_and_tiny_differences_keep_their_signal():
    assert_near(advantages_of("grpo", batch_of([3e38, -3e38]))[:, 0], [0.7071, -0.7071])
    assert_near(advantages_of("rloo", batch_of([2**24, 2**24 - 1]))[:, 0], [1, -1])


def test_gae_puts_the_score_on_the_last_real_token_whatever_the_padding():
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 0, 1, 0, 1, 1], [1, 0, 0, 0, 0, 0, 0, 0]]).bool()
    values = torch.full((3, 8), 99.0).masked_scatter(mask, torch.tensor([*VALUES, *VALUES, 0.25]))
    advantages = advantages_of("ppo", batch_of([1, 1, 1], tokens=8, mask=mask, values=values), lam=0.95)
    assert_near(advantages[mask], [*GAE, *GAE, 0.75], 1e-6)
    assert not advantages[~mask].any()


def test_discounting_holds_on_long_completions():
    terms = pad(torch.ones(1, 20_000), (0, 3))
    sums = discounted_sum(terms, terms > 0, 0.95)
    assert_near(sums[0, :20_000], (1 - 0.95 ** torch.arange(20_000, 0, -1).double()) / 0.05)


def test_ppo_without_a_critic_names_the_key():
    with pytest.raises(ValueError, match=r"algo\.estimator\.needs_critic"):
        advantages_of("ppo", batch_of([1]))


def test_maxrl_counts_negative_scores():
    assert built_in("maxrl")(batch_of([1, -1, None, 0, 0]), EstimatorConfig()).metrics == {"negative_scores": 0.25}


@pytest.mark.parametrize(
    ("weights", "penalties", "expected"),
    [
        ({"a": 1, "b": 1}, [0, 0, 0], [0.2989, -1.1154, 0.8165]),
        ({"a": 0, "b": 3}, [0, 0, 0], [-1, 0, 1]),
        ({"b": 1}, [0, 0, 3], [0, 1, -1]),  # The source `a` pays by the token here, so it is not in the score.
    ],
)
def test_gdpo_worked_examples(weights, penalties, expected):
    rewards = {"a": torch.tensor([1.0, 0, 0]), "b": torch.tensor([0.0, 10, 20])}
    scores = sum(weight * rewards[name] for name, weight in weights.items()) - torch.tensor(penalties)
    batch = batch_of(scores.tolist(), rewards=rewards, weights=weights)
    assert_near(advantages_of("gdpo", batch, eps=0)[:, 0], expected)


def test_gdpo_leaves_out_what_a_source_did_not_rate_and_keeps_equal_groups_at_zero():
    rewards = {"a": torch.tensor([1, 0, torch.nan, 9, 0.35, 0.35]), "b": torch.full((6,), 0.1)}
    scores = [1.1, 0.1, 0.1, None, 0.45, 0.45]
    batch = batch_of(scores, [0, 0, 0, 0, 1, 1], rewards=rewards, weights={"a": 1, "b": 1})
    advantages = advantages_of("gdpo", batch)[:, 0]
    assert_near(advantages, [2**0.5, -(2**0.5), 0, 0, 0, 0])
    assert not advantages[3:].any()
