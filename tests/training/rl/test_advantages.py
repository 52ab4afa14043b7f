import torch

from rlhf.algo.types import Estimate
from rlhf.config.schema.algo import AlgoConfig, EstimatorConfig, KlConfig
from rlhf.training.rl.advantages import compute_advantages
from rlhf.training.rl.batch import Batch
from rlhf.types import Completion, Episode, Group, Prompt, Score


def test_whitening_leaves_returns_and_unscored_completions_alone():
    prompt = Prompt("", "", "", [1])
    episode = Episode.of(prompt, Completion([2, 3], [0.0, 0.0], 0.0, "length"))
    scored = [(Group(draw, prompt, [episode]), [Score(total, {})]) for draw, total in enumerate([1.0, None, 1.0])]
    values = torch.arange(6.0).view(3, 2)
    algo = AlgoConfig(estimator=EstimatorConfig(needs_groups=False), kl=KlConfig(coef=0), whiten=True)

    batch = Batch.of([group for group, _ in scored])
    experience = compute_advantages(lambda *_: Estimate(values, values), batch, scored, algo, kl_coef=0)
    counted = values[[0, 2]]
    torch.testing.assert_close(experience.advantages[[0, 2]], (counted - counted.mean()) / counted.std())
    assert not experience.advantages[1].any() and torch.equal(experience.returns[[0, 2]], counted)
