"""`rlhf gradients`, against a policy whose exact figures are known."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlhf.cli.main import main
from rlhf.config.schema.train import ComputeConfig
from rlhf.evaluation.gradient_noise import measure
from rlhf.runtime.runtime import Runtime
from rlhf.training.rl.gradients import CountSketch, GradientMeter
from tests.commands.enumerable import ESTIMATORS, PROMPTS, Enumeration
from tests.support import small_runs
from tests.support.launch import overrides
from tests.support.tiny import save_tiny
from tests.training.marks import slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("gradients")


@pytest.fixture(scope="module")
def enumeration(root):
    (root / "prompts.txt").write_text("\n".join(PROMPTS))
    return Enumeration(root / "model")


def gradients(*arguments, folder):
    assert main(["gradients", *map(str, arguments), f"run.dir={folder}"]) == 0
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def toy(root, enumeration):
    settings = {
        "model.name": str(root / "model"),
        "data.train": str(root / "prompts.txt"),
        "reward.mine.path": "tests.commands.enumerable:score",
        "reward.mine.in_process": True,
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 2,
    }
    return overrides(settings)


def test_it_recovers_the_exact_figures(toy, enumeration, tmp_path):
    with patch("rlhf.commands.gradients.write_gradient_report"):
        results = gradients(*toy, "gradients.batches=150", "gradients.group_sizes=[]", folder=tmp_path)
    for name in ESTIMATORS:
        arm, exact = results["arms"][name], enumeration.exact(name)
        for figure in exact:
            low, high = arm[f"{figure}_interval"]
            assert low <= exact[figure] <= high, (name, figure)
        assert arm["noise"] == pytest.approx(exact["noise"], rel=0.3)
        assert arm["alignment"] == pytest.approx(exact["alignment"], abs=0.05)
    assert "pointing elsewhere: grpo" in results["verdict"] and "rloo" not in results["verdict"]
    assert results["arms"]["ppo"]["noise"] is None and "critic" in results["arms"]["ppo"]["unmeasured"]


@pytest.mark.slow
def test_the_intervals_cover_at_about_their_rate(enumeration):
    assert enumeration.chances @ enumeration.unbiased == pytest.approx(enumeration.true_gradient, abs=1e-5)
    random, chances = np.random.default_rng(0), enumeration.chances / enumeration.chances.sum()
    exact, hits = enumeration.exact("grpo"), []
    for drawn in random.choice(len(chances), (400, 64), p=chances):
        figures = measure(enumeration.gradients["grpo"][drawn], enumeration.unbiased[drawn], completions=4)
        hits.append([figures[name].interval[0] <= value <= figures[name].interval[1] for name, value in exact.items()])
    assert np.mean(hits, 0) == pytest.approx(0.95, abs=0.04)


def test_group_sizes_and_the_report(toy, tmp_path):
    results = gradients(*toy, "gradients.batches=8", "compare.algos=[rloo,reinforce_pp]", folder=tmp_path)
    assert list(results["arms"]["reinforce_pp"]["group_sizes"]) == ["1", "2", "4"]
    assert list(results["arms"]["rloo"]["group_sizes"]) == ["2", "4"]
    assert (tmp_path / "report.html").read_text().count("<svg") == 4


@pytest.mark.slow
def test_an_estimator_without_groups_is_measured_in_groups_of_one(toy, tmp_path):
    keys = ["rollout.group_size=1", "compare.algos=[reinforce_pp]", "gradients.batches=4", "gradients.group_sizes=[]"]
    with patch("rlhf.commands.gradients.write_gradient_report"):
        results = gradients(*toy, *keys, folder=tmp_path)
    assert list(results["arms"]["reinforce_pp"]["group_sizes"]) == ["1"]


@pytest.mark.parametrize("rank", [0, slow(2)])
def test_a_checkpoint_gives_the_gradient_that_its_run_took_next(rank, tiny_llama, tmp_path, no_report):
    """With the run's critic. The run's own batch stands in for a sampled one."""
    (tmp_path / "prompts.txt").write_text("\n".join(small_runs.PROMPTS))
    changes = {
        "algo": "ppo",
        "algo__kl__coef": 0,
        "critic__lr": 0.01,
        "model__lora__rank": rank,
        "checkpoint__every": 1,
    }
    settings = small_runs.settings(tiny_llama, tmp_path / "run", **changes)
    settings |= {"data.train": str(tmp_path / "prompts.txt"), "reward.mine.path": "tests.support.small_runs:checksum"}
    with small_runs.optimizer_steps() as steps:
        assert main(["train", *overrides(settings)]) == 0
    _, expected = steps[2]

    class SameBatch(GradientMeter):
        def __init__(self, training):
            super().__init__(training)
            sample, prompts = training.worker.sample, training.train_set.draw(4, 4)
            training.worker.sample = lambda _, size, **__: sample(prompts, size, stream="train", step=2)

    arguments = [tmp_path / "run/checkpoints/step-000001", "compare.algos=[ppo]", "gradients.batches=4"]
    with (
        patch("rlhf.commands.gradients.GradientMeter", SameBatch),
        patch("rlhf.commands.gradients.write_gradient_report"),
        small_runs.optimizer_steps() as measured,
    ):
        gradients(*arguments, "gradients.group_sizes=[]", folder=tmp_path / "out")
    for weights, _ in measured:
        assert all(map(torch.equal, weights, steps[2][0]))
    torch.testing.assert_close(measured[0][1], expected)

    if not rank:  # A critic that is named takes the place of the run's.
        other = save_tiny(tmp_path / "critic", seed=1, auto_class=AutoModelForSequenceClassification, num_labels=1)
        with (
            patch("rlhf.commands.gradients.GradientMeter", SameBatch),
            patch("rlhf.commands.gradients.write_gradient_report"),
            small_runs.optimizer_steps() as with_other,
        ):
            gradients(*arguments, "gradients.group_sizes=[]", f"critic.name={other}", folder=tmp_path / "other")
        assert all(map(torch.equal, with_other[0][0], steps[2][0]))
        assert not all(map(torch.allclose, with_other[0][1], expected))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("gradients.group_sizes=[3]", "cannot be cut into groups of 3"),
        ("compare.algos=[ppo]", "ppo cannot be measured"),
        ("gradients.batches=2", "greater than or equal to 4"),
    ],
)
def test_what_cannot_be_measured_is_refused(argument, message, toy, tmp_path, caplog):
    assert main(["gradients", *toy, argument, f"run.dir={tmp_path / 'out'}"]) == 2
    assert message in caplog.text and not (tmp_path / "out").exists()


def test_a_sketch_keeps_lengths_and_angles():
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(300, 400), (7,), (200, 64)]]
    sketcher, whole, sketches = CountSketch(weights, Runtime(ComputeConfig()), size=4099), [], []
    for shift in (1.0, -0.5):  # A mean that is not zero would add up in a sketch without signs.
        for weight in weights:
            weight.grad = torch.randn_like(weight) + shift
        sketcher.step()
        whole.append(torch.cat([weight.grad.flatten() for weight in weights]))
        sketches.append(sketcher.take())
    exact, sketched = (torch.stack(side) @ torch.stack(side).T for side in (whole, sketches))
    torch.testing.assert_close(sketched, exact, rtol=0, atol=0.06 * float(exact.max()))
