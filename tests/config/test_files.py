"""A config file as people save it gives the clean file's keys, or a message with the cause."""

import io
import json

import pytest

from rlhf.cli.main import main
from rlhf.config.files import read_file
from rlhf.config.layers import merge
from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import UserError

CLEAN = """\
data:
  train: données.csv
  system_prompt: |
    Be brief.
    Be kind 🙂
train:
  lr: 2e-6
"""
VALUES = {"data": {"train": "données.csv", "system_prompt": "Be brief.\nBe kind 🙂\n"}, "train": {"lr": 2e-6}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "exp.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return merge(read_file(TrainConfig, path))

    return read


SAVED_AS = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "document markers": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "indented": "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    "JSON": json.dumps(VALUES, indent=2),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_keys(read, form):
    assert read(SAVED_AS[form]) == VALUES


def test_a_merged_map_can_be_used_again(read):
    text = """
        reward:
          math: &light {weight: 0.1}
          exact: &heavier {<<: *light, weight: 0.5}
          length: *heavier
    """
    assert read(text)["reward"] == {"math": {"weight": 0.1}, "exact": {"weight": 0.5}, "length": {"weight": 0.5}}


@pytest.mark.parametrize(
    ("content", "messages"),
    [
        ("data:\n\ttrain: a.csv", ["line 2", "spaces instead of tabs"]),
        ("data: {train: données.csv}".encode("cp1252"), ["UTF-8"]),
        ("seed: 1".encode("utf-16-le"), ["UTF-8"]),
        ('seed: 1\ndata.train: "C:\\data\\a.csv"', ["line 2", "single quotes"]),
        ("seed: 1\ndata.prompt_template: Question: {prompt}", ["line 2", "in single quotes"]),
        ("seed: 1\ntask:gsm8k\nalgo: ppo", ["line 2", "could not find expected ':'"]),
        ("seed=1\nalgo=ppo", ["`key: value`"]),
        ("seed: 1\n---\nalgo: ppo", ["line 2", "one document"]),
        ("seed: 1\ndata.system_prompt: !include prompt.txt", ["line 2", "!include"]),
        ("```yaml\nseed: 1\n```", ["line 1", "found character '`'"]),
        ('{\n  // The seed.\n  "seed": 1\n}', ["line 3", "# before comments"]),
        ("seed:\xa01\nalgo: ppo", ["no-break spaces"]),
        ("model:\n\xa0\xa0name: m", ["line 2", "no-break spaces"]),
        ("", ["is empty"]),
        ("# Nothing yet.\n---\n", ["is empty"]),
        ("{}", ["is empty"]),
        ("train.lr: 1\ntrain: {lr: 2}", ["train.lr is set twice"]),
        ("train: {<<: 3}", ["line 1", "a mapping or list of mappings for merging"]),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, content, messages):
    with pytest.raises(UserError, match=r"exp\.yaml") as error:
        read(content)
    assert [message for message in messages if message not in str(error.value)] == []


def test_a_printed_config_reads_back_in_any_locale(read, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", output)
    assert main(["train", "model.name=m", "data.train=données.csv", "reward=math", "--cfg", "job"]) == 0
    assert read(output.buffer.getvalue())["data"]["train"] == "données.csv"
