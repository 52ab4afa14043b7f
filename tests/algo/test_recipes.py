"""Each recipe's YAML, run through the maths, against its paper's objective written out for one completion."""

from pathlib import Path

import pytest
import torch
import yaml

from rlhf.algo.estimation import run_estimator, whiten
from rlhf.algo.losses import aggregation_weights, kl_loss
from rlhf.config.load import Request, compose
from rlhf.config.schema.algo import AlgoConfig, EstimatorConfig, KlConfig, LossConfig
from rlhf.config.schema.stages import TrainConfig
from tests.algo.batches import assert_near, batch_of, built_in, policy_loss

FOLDER = Path(__file__).parents[2] / "configs" / "algo"
SCORES = torch.tensor([[1.0, 0.0, 0.3, 0.3], [5.0, 2.0, 4.0, 9.0]])
CENTERED = (SCORES - SCORES.mean(1, keepdim=True)).flatten()
STANDARD = CENTERED / SCORES.std(1).repeat_interleave(4)
LENGTHS = torch.tensor([6, 1, 3, 4, 2, 6, 5, 3])
MAX_NEW_TOKENS = 10
OLD = (-torch.rand(int(LENGTHS.sum()), generator=torch.Generator().manual_seed(1))).split(LENGTHS.tolist())


def load(name):
    keys = yaml.safe_load((FOLDER / f"{name}.yaml").read_text())["algo"]
    sections = {"estimator": EstimatorConfig, "kl": KlConfig, "loss": LossConfig}
    algo = AlgoConfig(**keys | {key: section(**keys.get(key, {})) for key, section in sections.items()})
    algo.loss.resolve()
    return algo


def surrogate(ratio, advantage, low=0.2, high=0.2):
    return torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def dr_grpo(row, log_ratio, _):
    return surrogate(log_ratio.exp(), CENTERED[row]).sum() / (8 * MAX_NEW_TOKENS)


def dapo(row, log_ratio, _):
    return surrogate(log_ratio.exp(), STANDARD[row], high=0.28).sum() / LENGTHS.sum()


def gspo(row, log_ratio, _):
    return surrogate(log_ratio.mean().exp(), STANDARD[row], 3e-4, 4e-4) / 8


def sapo(row, log_ratio, _):
    tau = 1 if STANDARD[row] > 0 else 1.05
    return (4 / tau * torch.sigmoid(tau * (log_ratio.exp() - 1)) * STANDARD[row]).mean() / 8


def maxrl(row, log_ratio, _):
    return surrogate(log_ratio.exp(), CENTERED[row] / (SCORES[row // 4].mean() + 1e-6)).sum() / LENGTHS.sum()


def dppo(row, log_ratio, _):
    current = log_ratio.exp() * OLD[row].exp()
    is_kept = (current - OLD[row].exp()) * CENTERED[row].sign() <= 0.15
    return (is_kept * log_ratio.exp() * CENTERED[row]).sum() / (8 * MAX_NEW_TOKENS)


def reinforce_pp_baseline(row, log_ratio, ref_gap):
    every_token = CENTERED.repeat_interleave(LENGTHS)
    advantage = (CENTERED[row] - every_token.mean()) / every_token.std()
    return (surrogate(log_ratio.exp(), advantage) - 0.01 * ref_gap**2 / 2).sum() / LENGTHS.sum()


@pytest.mark.parametrize("objective", [dr_grpo, dapo, gspo, reinforce_pp_baseline, sapo, maxrl, dppo])
@pytest.mark.parametrize("drift", [1e-3, 0.3])
def test_a_recipe_gives_its_papers_objective(objective, drift):
    algo = load(objective.__name__)
    torch.manual_seed(0)
    mask = torch.arange(6) < LENGTHS[:, None]
    rows = mask.nonzero()[:, 0]
    old, ref = torch.cat(OLD), -torch.rand(len(rows))
    current = (old + drift * torch.randn(len(rows))).requires_grad_()

    batch = batch_of(SCORES.flatten().tolist(), [0] * 4 + [1] * 4, tokens=6, mask=mask)
    advantages = run_estimator(built_in(algo.estimator.name), batch, algo.estimator).advantages
    if algo.whiten:
        advantages = whiten(advantages, mask, algo.whiten_std_correction)
    losses, _ = policy_loss(current, old, advantages[mask], algo.loss, rows)
    losses = losses + algo.kl.coef * kl_loss(current, ref, old, algo.kl.estimator)
    loss = (losses * aggregation_weights(mask, algo.loss.aggregation, MAX_NEW_TOKENS)[mask]).sum()

    expected = -sum(objective(row, (current - old)[rows == row], (current - ref)[rows == row]) for row in range(8))
    assert algo.kl.placement == "loss"
    assert_near(loss, expected.detach(), 1e-6)
    assert_near(torch.autograd.grad(loss, current)[0], torch.autograd.grad(expected, current)[0], 1e-6)


def composed(name, lag=0):
    return compose(TrainConfig, Request(overrides=({("algo", "name"): name, ("rollout", "lag"): lag},)))


@pytest.mark.parametrize("name", ["gspo", "trl_rloo"])
def test_a_recipe_of_whole_completions_weights_tokens_only_for_stale_samples(name):
    assert composed(name).correction(is_exact=False) is None
    assert composed(name, lag=1).correction(is_exact=True).kind == "truncate"


def test_cispo_samples_and_penalises_length_as_dapo_does():
    cispo, dapo = composed("cispo"), composed("dapo")
    assert (cispo.rollout, cispo.score) == (dapo.rollout, dapo.score)


def test_maxrl_adds_its_authors_epsilon_to_the_mean():
    result = run_estimator(built_in("maxrl"), batch_of([2e-6, 0]), load("maxrl").estimator)
    assert_near(result.advantages[:, 0], [0.5, -0.5])


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.yaml")))
def test_a_config_names_itself_and_what_its_estimator_needs(name):
    algo = load(name)
    assert algo.name == name
    assert algo.estimator.needs_critic == (algo.estimator.name == "ppo")
    assert algo.estimator.needs_groups == (algo.estimator.name not in ("ppo", "reinforce_pp"))
