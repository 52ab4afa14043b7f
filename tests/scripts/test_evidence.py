"""The script behind the evidence page: its arithmetic against worked values, and its commands on a tiny model."""

import json

import pytest

from rlhf.algo.estimators import grpo, rloo
from rlhf.cli.main import main
from rlhf.runs.logs import read_run
from scripts.evidence import __main__ as evidence
from scripts.evidence import budgets, coins, difficulty, tasks
from tests.support import small_runs
from tests.support.launch import overrides
from tests.tracking.runs import make_run

pytestmark = pytest.mark.slow


def run_with(folder, rewards, kls, seconds):
    rows = [
        {"step": step, "reward/mean": reward, "kl/mean": kl, "time/step": seconds}
        for step, (reward, kl) in enumerate(zip(rewards, kls, strict=True), 1)
    ]
    return read_run(make_run(folder, metrics=rows))


def test_runs_are_read_at_the_largest_budget_that_all_reach(tmp_path):
    # Smoothed, the rewards are 0, 0.3, 0.5 and 0, 0.1, 0.2, and the KLs 0, 2, 4 and 0, 0.5, 1.
    # The minutes are 2, 3, 4 and 1, 1.5, 2.
    arms = {
        "bold": [run_with(tmp_path / "bold", [0, 0.6, 0.9], [0, 4, 8], seconds=120)],
        "shy": [run_with(tmp_path / "shy", [0, 0.2, 0.4], [0, 1, 2], seconds=60)],
    }
    for spending, budget, bold in ((budgets.kl_spent, 1, 0.15), (budgets.minutes_spent, 2, 0)):
        assert budgets.common_budget(spending, arms) == budget
        assert budgets.rewards_at(budget, spending, arms) == {"bold": [bold], "shy": [pytest.approx(0.2)]}


def test_a_run_whose_sampled_kl_stays_below_zero_is_read_where_it_is_highest(tmp_path):
    arms = {"still": [run_with(tmp_path / "still", [0.3, 0.5], [-0.01, -0.05], seconds=60)]}
    assert budgets.shown_budgets(budgets.kl_spent, arms) == [-0.01]
    assert budgets.rewards_at(-0.01, budgets.kl_spent, arms) == {"still": [0.3]}
    assert budgets.shown_budgets(budgets.minutes_spent, arms) == [0.75, 1.5]


def test_the_shares_of_hard_middling_and_easy_groups():
    groups = [[1, 0, 0, 0.0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    # Distances from the mean add up to 1.5, 2 and 1.5, and the deviations are 0.5, 0.577 and 0.5.
    for estimator, expected in ((rloo, [0.3, 0.4, 0.3]), (grpo, [0.317, 0.366, 0.317])):
        sizes = difficulty.advantage_sizes(estimator.estimate, groups)
        assert difficulty.shares(sizes, groups) == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("no_report")
def test_one_command_fills_a_section_and_leaves_the_prose(tiny_llama, tmp_path, monkeypatch):
    prompts, page = tmp_path / "prompts.txt", tmp_path / "evidence.md"
    prompts.write_text("\n".join(small_runs.PROMPTS))
    page.write_text("Before.\n<!-- tiny -->\nStale.\n<!-- end of tiny -->\nAfter.\n")
    (tmp_path / "evidence").mkdir()
    settings = small_runs.settings(tiny_llama, tmp_path, reward__mine__path="tests.support.small_runs:checksum")
    settings |= {"data.train": str(prompts), "data.eval": str(prompts)}
    experiment = tasks.Task(tuple(overrides(settings)), steps=2, gradient_keys=("gradients.batches=4",))
    exit_codes = []
    monkeypatch.setattr(evidence, "_rlhf", lambda command: exit_codes.append(main(command)))
    monkeypatch.setattr("rlhf.commands.compare.write_report", lambda *_, **__: None)
    monkeypatch.setattr("rlhf.commands.gradients.write_gradient_report", lambda *_: None)

    evidence.run(experiment, tmp_path / "runs")
    evidence.publish("tiny", experiment, tmp_path / "runs", page)

    text = page.read_text()
    assert exit_codes == [0] * 5 and (tmp_path / "evidence/tiny.png").is_file()
    assert text.startswith("Before.\n") and text.endswith("\nAfter.\n") and "Stale" not in text
    assert text.count("| `ppo` |") == 3 and "the 24 groups" in text


@pytest.mark.usefixtures("no_report")
def test_leaving_one_out_changes_neither_noise_nor_direction(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_rlhf", main)
    monkeypatch.setattr("rlhf.commands.gradients.write_gradient_report", lambda *_: None)
    evidence.run(coins.Coins(lengths=(4,), critic_steps=2, batches=8), tmp_path)
    results = json.loads((tmp_path / "4-tosses/results.json").read_text())
    assert results["group_sizes"]["8"]["completion/length"] == 4
    for figure in ("noise", "alignment"):
        assert results["arms"]["group_mean"][figure] == pytest.approx(results["arms"]["rloo"][figure], rel=1e-3)


def test_the_page_has_a_place_for_every_experiment():
    text = evidence.PAGE.read_text()
    assert all(f"<!-- {name} -->" in text and f"<!-- end of {name} -->" in text for name in evidence.EXPERIMENTS)
