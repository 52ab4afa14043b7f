"""The pipeline script on a tiny model: its data is sound, and each command takes what the one before wrote."""

import pytest

from rlhf.cli.main import main
from scripts import pipeline
from tests.support.supervised import read_rows

pytestmark = pytest.mark.slow


def test_the_rule_labels_the_pairs_and_no_held_out_prompt_is_trained_on(tmp_path):
    pipeline.write_data(tmp_path)
    assert pipeline.rule([" It was great, great and dull.", " It was warm, long and fresh."]) == [0, 2]
    pairs = read_rows(tmp_path / "pairs-train.jsonl") + read_rows(tmp_path / "pairs-test.jsonl")
    assert all(pipeline.merit(pair["chosen"]) > pipeline.merit(pair["rejected"]) for pair in pairs)
    train, test = (
        {row["prompt"] for file in tmp_path.glob(f"*-{split}.jsonl") for row in read_rows(file)}
        for split in ("train", "test")
    )
    assert len(test) == pipeline.HELD_OUT_PROMPTS and not train & test


@pytest.mark.usefixtures("no_report")
def test_the_commands_chain_and_an_untrained_model_fails_the_verdict(tiny_llama, tmp_path):
    pipeline.write_data(tmp_path / "data")
    commands = pipeline.commands(tiny_llama, tmp_path)
    assert not any("rule" in argument.split("=")[0] for command in commands[:4] for argument in command)
    for command in commands:
        brief = [] if command[0] == "eval" else ["train.steps=1", "log.wandb.mode=disabled"]
        assert main([*command, *brief, "eval.max_prompts=8"]) == 0
    assert not pipeline.verdict(tmp_path)
