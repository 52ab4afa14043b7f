import json
import subprocess
import sys

import pytest

from rlhf.cli.main import main
from rlhf.data.readers import sources
from tests.support.supervised import write_rows

SCRIPT = """
import json, sys
from rlhf.cli.main import main

for arguments in json.loads(sys.argv[1]):
    assert main(arguments) == 2, arguments
    assert not {"torch", "transformers"} & set(sys.modules), arguments
"""
REWARD = """
with open("loads", "a") as loads:
    loads.write("x")

def steps(completions, trainer_state, **_):
    return [float(trainer_state.max_steps)] * len(completions)

def needs_level(completions, level): ...
"""
MINE = "reward.mine.path=reward.py:steps"
MISTAKES = {
    f"train data.train=absent.jsonl {MINE}": "there is no file or folder 'absent.jsonl'",
    f"train data.train=good.jsonl data.prompt_column=q {MINE}": "has no column 'q'",
    f"train data.train=good.jsonl data.prompt_template={{q}}? {MINE}": "names no column",
    f"check data.train=number.jsonl {MINE}": "line 2: expected text or a list of messages",
    f"eval data.eval=cut.jsonl {MINE}": "cut.jsonl, line 2",
    "train data.train=good.jsonl reward.mine.path=absent.py:f": "absent.py",
    "eval data.eval=good.jsonl reward.mine.path=reward.py:needs_level": "level",
    "generate data.train=good.jsonl generate.output=out.jsonl reward=math": "no answer column",
    "sft data.train=good.jsonl": "data.completion_column",
    "rm data.train=good.jsonl": "data.chosen_column",
    "dpo data.train=good.jsonl": "data.chosen_column",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "good.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    write_rows(tmp_path / "number.jsonl", [{"prompt": "a"}, {"prompt": 5}])
    (tmp_path / "cut.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "reward.py").write_text(REWARD)


def test_mistakes_in_data_and_rewards_come_before_torch():
    commands = [[*command.split(), "model.name=owner/model"] for command in MISTAKES]
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected, error in zip(MISTAKES.values(), done.stderr.split("Error: ")[1:], strict=True):
        assert expected in error


def test_the_run_takes_over_what_was_read_and_started(tiny_llama, tmp_path, monkeypatch, caplog, no_report):
    reads, read_file = [], sources.read_file
    monkeypatch.setattr(sources, "read_file", lambda path, *rest: reads.append(path) or read_file(path, *rest))
    sizes = ["rollout.prompts_per_step=1", "rollout.group_size=2", "rollout.max_new_tokens=2"]
    assert main(["train", f"model.name={tiny_llama}", "data.train=good.jsonl", "run.dir=run", MINE, *sizes]) == 0
    assert (len(reads), (tmp_path / "loads").read_text(), caplog.text.count("2 rows")) == (1, "x", 1)
    first_step = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first_step["reward/mine"] == 2, "the run's length is known only after the reward has started"
