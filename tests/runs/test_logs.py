import json
import os

import numpy as np
import pytest

from rlhf.runs.logs import RunLogs, dumps_by_step
from rlhf.runs.records import read_records, to_json
from tests.tracking.runs import AWKWARD_TEXTS, record, step_metrics


def write_steps(files, steps):
    for step in steps:
        if step % 2 == 0:
            files.add_evaluation(step, {"eval/reward/mean": step / 10}, [record()])
        if step:
            files.add_step(step, step_metrics(step), [record(completion=f"at {step}")])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_any_text_comes_back_exactly_and_takes_one_line(tmp_path):
    records = [record(completion=text, prompt=[{"role": "user", "content": text}]) for text in AWKWARD_TEXTS]
    RunLogs(tmp_path, 0).add_step(1, {}, records)
    text = (tmp_path / "rollouts/step-000001.jsonl").read_text(encoding="utf-8")
    assert [json.loads(line) for line in text.splitlines()] == records
    assert "שלום" in text


def test_json_is_strict():
    values = {"a": float("nan"), "b": [np.float32("inf"), np.int64(2), 0.1], "c": "NaN"}
    assert to_json(values) == '{"a": null, "b": [null, 2, 0.1], "c": "NaN"}'


def test_a_step_without_completions_has_no_dump(tmp_path):
    RunLogs(tmp_path, 0).add_step(1, {"train/loss": 2.0}, [])
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


@pytest.mark.parametrize("checkpoint", [0, 1, 2, 5])
def test_a_resumed_run_leaves_the_files_of_an_unbroken_one(tmp_path, checkpoint):
    write_steps(RunLogs(tmp_path / "whole", 0), range(7))
    broken = tmp_path / "broken"
    write_steps(RunLogs(broken, 0), range(6))
    for name in ("metrics.jsonl", "evals/metrics.jsonl", "rollouts/.step-000006.jsonl.7.partial"):
        with (broken / name).open("ab") as file:
            file.write(b'{"step": 6, "text": "\xd7')

    files = RunLogs(broken, checkpoint)
    assert [row["step"] for row in read_records(broken / "metrics.jsonl")] == list(range(1, checkpoint + 1))
    assert list(dumps_by_step(broken / "rollouts")) == list(range(1, checkpoint + 1))
    assert list(dumps_by_step(broken / "evals")) == (list(range(0, checkpoint + 1, 2)) if checkpoint else [])
    write_steps(files, range(checkpoint + 1 if checkpoint else 0, 7))
    assert contents(broken) == contents(tmp_path / "whole")


def test_resuming_keeps_the_steps_after_a_damaged_line_and_the_users_own_files(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n\0\0\0\n{"step": 3}\n{"step": 4}\n')
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/step-notes.jsonl").write_text("mine")
    RunLogs(tmp_path, 3)
    assert read_records(tmp_path / "metrics.jsonl") == [{"step": 1}, {"step": 3}]
    assert (tmp_path / "rollouts/step-notes.jsonl").exists()


def test_sync_reaches_every_file_and_folder_once(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    files = RunLogs(tmp_path, 0)
    write_steps(files, range(3))
    (tmp_path / "rollouts/step-000001.jsonl").unlink()
    files.sync()
    files.sync()
    assert sorted(synced) == sorted(path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")])
