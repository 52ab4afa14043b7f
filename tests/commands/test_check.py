import re
from functools import partial

import pytest
import torch

from rlhf.cli.main import main
from rlhf.commands.check import check
from rlhf.config.checks import resolve
from rlhf.config.layers import merge, to_layer
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.errors import UserError
from rlhf.kernels.logits import draw, draw_rows
from rlhf.memory import plan as memory
from rlhf.runtime.optimizer import Learner
from rlhf.training.rl import forecast
from rlhf.training.rl.loop import PolicyTraining
from tests.support.tiny import save_tiny

REWARDS = """
def varied(completion_ids, **_):
    return [ids[0] / 1000 for ids in completion_ids]

def constant(completions, **_):
    return [0.625] * len(completions)

def absent(completions, **_):
    return [None] * len(completions)
"""


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True)


@pytest.fixture
def config_for(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    update = Learner.update

    def update_that_changes_nothing(learner, *arguments):
        before = [weight.clone() for weight in learner.parameters.values()]
        norm = update(learner, *arguments)
        assert all(map(torch.equal, before, learner.parameters.values()))
        return norm

    monkeypatch.setattr(Learner, "update", update_that_changes_nothing)
    (tmp_path / "rows.csv").write_text(f"question,answer\n[red]one\x1b[2J,007\ntwo,2\n{'long ' * 20},3\n")
    (tmp_path / "rewards.py").write_text(REWARDS)

    def make(*functions, **settings):
        values = {
            "model.name": chat_model,
            "data": {"train": "rows.csv", "shuffle": False, "max_prompt_tokens": 40},
            "rollout": {"group_size": 4, "max_new_tokens": 5},
            **{f"reward.{name}": {"path": f"rewards.py:{name}", "in_process": True} for name in functions},
        }
        return resolve(build(TrainConfig, merge(to_layer(TrainConfig, values), to_layer(TrainConfig, settings))))

    return make


def figure(output, label):
    return re.search(rf"{label} +(\S+)", output)[1]


def test_it_shows_the_run_without_starting_it(config_for, capsys, tmp_path):
    assert check(config_for("varied", "constant")) == {}
    output = capsys.readouterr().out
    assert r"<|bos|><|user|>[red]one\x1b[2J<|end|><|assistant|>" in output and "\x1b" not in output
    assert re.search(r"training +2 +1 +2 +7 +12 +16", output)
    assert re.search(r"score +varied +constant", output) and "Answer: '007'" in output
    rows = re.findall(r"(?:cut|ended) +(0\.\d+) +(0\.\d+) +0\.625", output)
    assert len(rows) == 12 and all(float(score) == pytest.approx(float(own) + 0.625) for score, own in rows)
    assert figure(output, "groups whose rewards are all equal") == "0%"
    assert int(figure(output, "completions cut at the limit")[:-1]) > 80
    assert float(figure(output, "gap in a log-probability")) < 1e-4
    assert "Estimated memory" in output
    assert {path.name for path in tmp_path.iterdir()} <= {"rows.csv", "rewards.py", "__pycache__"}


@pytest.mark.parametrize(
    ("reward", "kl", "update"), [("varied", 0.0, "10.0"), ("constant", 0.1, "10.0"), ("constant", 0.0, "2.0")]
)
def test_it_scales_what_it_times_to_the_whole_run(reward, kl, update, config_for, capsys, monkeypatch):
    """On a clock by which an optimiser's step takes 1 s, and the passes over a completion of one token 1/16 s."""
    now, real_update = [0.0], PolicyTraining.update

    def timed_update(training, algorithm, buffer, *rest):
        now[0] += 1 + int(buffer.experience.scored.sum()) / 16
        return real_update(training, algorithm, buffer, *rest)

    monkeypatch.setattr(PolicyTraining, "update", timed_update)
    monkeypatch.setattr(forecast, "perf_counter", lambda: now[0])
    monkeypatch.setattr(forecast, "_tokens", lambda _, examples: len(examples))
    settings = {"rollout.prompts_per_step": 32, "train.minibatches": 2, "train.steps": 100, "algo.kl.coef": kl}
    check(config_for(reward, **settings, **{"data.eval": "rows.csv", "eval.every": 30}))
    output = capsys.readouterr().out
    assert re.search(rf"step +100 .*update {update}", output) and re.search(r"evaluation +5 ", output)
    assert ("Up to" in output) == (update == "2.0")


def test_a_budget_sets_the_steps_and_too_few_are_pointed_out(config_for, capsys, caplog, monkeypatch):
    expected = forecast.Forecast({"update": 100.0}, skipped=0.0, evaluation=0.0)
    monkeypatch.setattr("rlhf.commands.check.forecast", lambda *_: expected)
    monkeypatch.setattr("rlhf.runtime.clock.monotonic", lambda: 0.0)
    assert check(config_for("varied", **{"train.budget": 600})) == {}
    assert re.search(r"step +5 +100", capsys.readouterr().out)
    assert "too slow to move the model" in caplog.text and "Nothing here" not in caplog.text


def test_equal_groups_bring_advice_and_a_hint_is_shown(config_for, capsys, caplog, tmp_path):
    caplog.set_level("INFO", "rlhf")
    (tmp_path / "rows.csv").write_text('question,answer,solution\nsum,12,"5+3\n8+4=12\nSo 12"\n')
    check(config_for("constant", **{"curriculum.hint_column": "solution"}))
    assert "100% of the groups have equal rewards, and teach nothing. Try algo=efficient" in caplog.text
    assert re.search(r"sum<\|end\|><\|assistant\|>5\+3\s", capsys.readouterr().out)
    caplog.clear()
    check(config_for("constant", **{"algo.name": "efficient"}))
    assert "Try algo=efficient" not in caplog.text and "train on them first" in caplog.text


def warm_start(folder, answer):
    (folder / "rules.py").write_text(f"def repair(draft, columns): return {answer}")
    return {"algo.warm_start": {"steps": 10, "batch_size": 2, "repair": "rules.py:repair", "lr": 0.1}}


@pytest.mark.parametrize(
    ("budget", "supervised", "others"), [(900, 10, 3), pytest.param(480, 4, 0, marks=pytest.mark.slow)]
)
def test_it_shows_a_supervised_start_and_fits_it_into_the_budget(
    budget, supervised, others, config_for, tmp_path, capsys, caplog, monkeypatch
):
    def with_round_times(*arguments):
        found = forecast.forecast(*arguments)
        assert found.drafts > 0 and found.supervised_step > 0
        return forecast.Forecast({"update": 100.0}, skipped=0.0, evaluation=0.0, drafts=425.0, supervised_step=10.0)

    monkeypatch.setattr("rlhf.commands.check.forecast", with_round_times)
    monkeypatch.setattr("rlhf.runtime.clock.monotonic", lambda: 0.0)
    keys = warm_start(tmp_path, "'mended' if columns['answer'] == '2' else None")
    assert check(config_for("varied", **keys, **{"train.budget": budget})) == {}
    output = capsys.readouterr().out
    assert "an answer for 50% of its first 2 prompts" in output and re.search(r"'two' .*'mended'", output)
    assert re.search(rf"supervised step +{supervised} +10.0\s+step +{others} +100", output)
    assert ("no reward trains it" in caplog.text) == (not others)


@pytest.mark.slow
def test_a_repair_that_skips_every_draft_is_trouble(config_for, tmp_path):
    assert check(config_for("varied", **warm_start(tmp_path, None))).keys() == {"warm start"}


def test_it_says_what_will_stop_learning(config_for, caplog):
    troubles = check(config_for("constant"))
    assert troubles.keys() == {"equal_rewards", "cut"}
    assert "same reward, 0.625" in caplog.text and "rollout.max_new_tokens=5" in caplog.text


@pytest.mark.parametrize(
    ("reward", "more", "code"), [("varied", [], 0), ("constant", [], 1), ("varied", ["data.eval=rows.csv"], 1)]
)
def test_its_exit_code_says_whether_it_found_trouble(reward, more, code, config_for, chat_model):
    keys = [f"model.name={chat_model}", "data.train=rows.csv", "rollout.max_new_tokens=5", "rollout.group_size=4"]
    assert main(["check", *keys, f"reward.mine.path=rewards.py:{reward}", "reward.mine.in_process=true", *more]) == code


def test_a_batch_with_no_score_at_all_is_explained(config_for):
    assert check(config_for("absent")).keys() == {"unscored"}


def test_it_sees_a_sampler_that_disagrees_with_the_trainer(config_for, monkeypatch):
    def drifting(logits, keys, positions, *rest):  # Late enough to pass the sampler's own check at the start.
        return draw(logits * (1 + (positions[:, None] > 3)), keys, positions, *rest)

    monkeypatch.setattr("rlhf.kernels.decoding.draw_rows", partial(draw_rows, draw=drifting))
    assert check(config_for("varied")).keys() == {"sampler_gap"}


def test_an_update_that_fails_is_one_more_trouble(config_for, monkeypatch):
    monkeypatch.setattr("rlhf.runtime.optimizer._gradient_norm", lambda _: float("nan"))
    monkeypatch.setattr("rlhf.runtime.optimizer.MAX_SKIPS_IN_A_ROW", 1)
    assert "The gradient was not finite" in check(config_for("varied"))["update"]


def test_it_says_what_runs(config_for, caplog):
    caplog.set_level("INFO", "rlhf")
    check(config_for("varied", train={"device": "cpu"}))
    assert "Device: cpu, precision: fp32, sampler: engine." in caplog.messages


def test_off_the_cpu_the_estimate_does_not_stop_it(config_for, monkeypatch):
    monkeypatch.setattr(memory, "memory_capacity", lambda _: 1e8)
    monkeypatch.setattr("rlhf.commands.check.may_refuse", lambda *_: False)
    assert check(config_for("varied")).keys() == {"memory"}


def test_the_estimate_is_shown_when_nothing_can_be_loaded(config_for, capsys, monkeypatch):
    monkeypatch.setattr(memory, "memory_capacity", lambda _: 1e8)
    with pytest.raises(UserError, match=r"(?s)will not fit.*Nothing was sampled"):
        check(config_for("varied"))
    assert re.search(r"Estimated memory: .* of 0\.1 GB", capsys.readouterr().out)
    assert check(config_for("varied", train={"check_memory": False})).keys() == {"memory"}


def test_held_out_rows_are_scored_too(config_for, tmp_path, capsys):
    (tmp_path / "held.csv").write_text("question,answer\nthree,\n")
    (tmp_path / "rewards.py").write_text(
        "def needs_answer(completion_ids, answer, **_):\n"
        "    return [ids[0] / 1000 if known else None for ids, known in zip(completion_ids, answer)]\n"
    )
    troubles = check(config_for("needs_answer", **{"data.eval": "held.csv"}))
    assert "100% of held-out completions have no score" in troubles["held out"]
    assert "Over 1 held-out prompts" in capsys.readouterr().out
