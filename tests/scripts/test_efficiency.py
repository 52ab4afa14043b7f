"""The study of `algo=efficient`: its rows, and its stages on a tiny model."""

import json
import re

import pytest

from scripts.efficiency import __main__ as efficiency
from scripts.efficiency import study, tables
from scripts.efficiency.tasks import CHAINS, FRESH_CHAINS, TASKS
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", TASKS)
def test_no_prompt_is_in_two_splits(task):
    splits = TASKS[task].splits()
    prompts = [row["prompt"] for rows in splits.values() for row in rows]
    assert len(set(prompts)) == len(prompts)
    assert len(splits["validation"]) == len(splits["test"]) == 256


def test_the_fresh_chains_hold_out_other_prompts_than_they_train_on():
    splits = FRESH_CHAINS.splits()
    test, train = ({row["prompt"] for row in splits[split]} for split in ("test", "train"))
    assert not test & train
    assert splits["test"] != CHAINS.splits()["test"]


def test_a_chains_solution_is_right_and_has_the_answer_only_at_its_end():
    for row in CHAINS.splits()["test"]:
        terms = re.findall(r"(?:- )?\d+", row["prompt"])
        assert sum(int(term.replace(" ", "")) for term in terms) == int(row["answer"])
        numbers = re.findall(r"\d+", row["solution"])
        assert numbers.index(row["answer"]) == len(numbers) - 1 == 3 * row["level"] - 1


def tiny_study(folder):
    small = ["eval.max_prompts=2", "rollout.max_new_tokens=4", "train.precision=fp32"]
    model = save_tiny(folder / "model", chat=True, max_position_embeddings=1024)
    return ["--model", str(model), "--output", str(folder), "--completions", "8", "--set", *small]


def test_the_short_quiz_has_its_own_rows_and_the_settings_of_the_quiz(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "FINAL_SEEDS", [2])
    (tmp_path / "tuned.json").write_text('{"quiz": [2, 2, 0.003]}')
    efficiency.main(["final", "--tasks", "quiz", *tiny_study(tmp_path)])
    config = (tmp_path / "final/short-quiz/efficient-seed2/config.yaml").read_text()
    assert "short-quiz-train.jsonl" in config and "lr: 0.003" in config
    assert len((tmp_path / "data/short-quiz-train.jsonl").read_text().splitlines()) == 96


def test_the_stages_choose_on_validation_and_report_on_other_seeds_and_prompts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "GRID", [(2, 2, 1.0)])
    for module in (study, tables):
        monkeypatch.setattr(module, "FINAL_SEEDS", [2])
    efficiency.main(["tune", "screen", "final", "control", "shares", "--tasks", "chains", *tiny_study(tmp_path)])
    printed = capsys.readouterr().out
    assert "failed" not in printed and all(f"| {arm} |" in printed for arm in ("sft+grpo", "efficient+hints", "hints"))
    assert json.loads((tmp_path / "tuned.json").read_text())["chains"] == [2, 2, CHAINS.lr]
    for stage, split, seeds in (("tune", "validation", "0"), ("screen", "validation", "1"), ("final", "test", "2")):
        configs = [file.read_text() for file in tmp_path.glob(f"{stage}/*/*/config.yaml")]
        assert configs and all(f"-{split}.jsonl" in text and re.search(f"seed: [{seeds}]", text) for text in configs)
