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


def test_the_stages_choose_on_validation_and_report_on_other_seeds_and_prompts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "GRID", [(2, 2, 1.0)])
    for module in (study, tables):
        monkeypatch.setattr(module, "FINAL_SEEDS", [2])
    small = ["eval.max_prompts=2", "rollout.max_new_tokens=4", "train.precision=fp32"]
    model = save_tiny(tmp_path / "model", chat=True, max_position_embeddings=1024)
    common = ["--model", str(model), "--output", str(tmp_path), "--completions", "8", "--set", *small]
    efficiency.main(["tune", "screen", "final", "control", "shares", "--tasks", "chains", *common])
    printed = capsys.readouterr().out
    assert "failed" not in printed and all(f"| {arm} |" in printed for arm in ("sft+grpo", "efficient+hints", "hints"))
    assert json.loads((tmp_path / "tuned.json").read_text())["chains"] == [2, 2, CHAINS.lr]
    for stage, split, seeds in (("tune", "validation", "0"), ("screen", "validation", "1"), ("final", "test", "2")):
        configs = [file.read_text() for file in tmp_path.glob(f"{stage}/*/*/config.yaml")]
        assert configs and all(f"-{split}.jsonl" in text and re.search(f"seed: [{seeds}]", text) for text in configs)
