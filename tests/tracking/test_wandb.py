"""The real client, offline."""

import json
import os
import struct
import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli
from wandb.proto.wandb_internal_pb2 import Record

from rlhf.runs.logs import read_run
from rlhf.tracking import tracker as tracker_module
from rlhf.tracking.loggers import wandb_mode
from tests.support import supervised
from tests.tracking.runs import AWKWARD_TEXTS, make_tracker, record, step_metrics


@pytest.fixture(autouse=True)
def logged_out(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(tracker_module, "write_report", lambda *_: None)
    yield
    wandb.teardown()


def read_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, and in them pieces with a header of 7 bytes."""
    data, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _checksum, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def read_table(path):
    table = json.loads(path.read_text(encoding="utf-8"))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_metrics_and_completions_reach_one_run_across_a_resume(tmp_path, caplog):
    folder = tmp_path / "my-run"
    completions = [record(completion=text) for text in AWKWARD_TEXTS] + [record(score=None)]
    with make_tracker(folder, mode="offline", config={"train": {"steps": 2}}, samples=True) as tracker:
        tracker.evaluation(0, {"eval/reward/mean": 0.25}, [record()])
        tracker.step(1, step_metrics(1), completions)
        tracker.step(2, step_metrics(2), [])
    (folder / "wandb").rename(folder / "first")  # wandb names its folders by the second.
    with make_tracker(folder, start_step=1, mode="offline", config={"train": {"steps": 3}}) as tracker:
        tracker.step(2, step_metrics(2), [])
        tracker.step(3, step_metrics(3), [])
    assert "failed" not in caplog.text

    logged = []
    for part in ("first", "wandb"):
        (path,) = folder.glob(f"{part}/offline-run-*/*.wandb")
        records = list(read_records(path))
        run = next(each.run for each in records if each.HasField("run"))
        assert (run.run_id, run.project, run.run_group, run.display_name) == ("abc123", "tests", "sweep", "my-run")
        assert "train" in [item.key for item in run.config.update]
        assert any(each.metric.glob_name == "*" and each.metric.step_metric == "step" for each in records)
        for items in (each.history.item for each in records if each.HasField("history")):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            logged.append((row["step"], row.get("reward/mean", row.get("eval/reward/mean"))))
    assert logged == [(0, 0.25), (1, 0.1), (2, 0.2), (2, 0.2), (3, 0.3)]

    (path,) = folder.glob("first/offline-run-*/files/media/table/completions*.json")
    rows = read_table(path)
    assert (rows[0]["completion"], rows[0]["reward/liked"], rows[-1]["score"]) == (AWKWARD_TEXTS[0], 1.0, None)


def test_by_default_no_text_is_sent_and_the_variables_name_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["rlhf", "train", "data.system_prompt=confidential"])
    for name in ("PROJECT", "NAME", "RUN_GROUP"):
        monkeypatch.setenv(f"WANDB_{name}", name.lower())
    config = {
        "data": {"system_prompt": "confidential", "chat": "auto"},
        "env": {"kwargs": {"a": "confidential", "b": 2}},
    }
    records = [record(prompt="confidential", completion="confidential")]
    with make_tracker(tmp_path, mode="offline", config=config, project=None, group=None) as tracker:
        tracker.evaluation(0, {"eval/reward/mean": 0.25}, records)
        tracker.step(1, step_metrics(1), records)
    files = [file for file in (tmp_path / "wandb").rglob("*") if file.is_file()]
    assert [file for file in files if b"confidential" in file.read_bytes()] == []

    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    run = next(each.run for each in read_records(path) if each.HasField("run"))
    assert (run.project, run.display_name, run.run_group) == ("project", "name", "run_group")
    sent = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert (sent["data"], sent["env"]) == ({"chat": "auto"}, {"kwargs": {"b": 2}})
    assert sum(each.HasField("history") for each in read_records(path)) == 2


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_follows_wandb_s_own_commands_despite_a_login(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    assert CliRunner().invoke(cli, [mode]).exit_code == 0
    assert (wandb_mode("auto"), wandb_mode("online")) == (mode, "online")


def test_the_variables_give_the_id_the_job_type_and_the_folder(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    for name, value in {"RUN_ID": "mine", "JOB_TYPE": "trial", "DIR": str(tmp_path / "scratch")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with make_tracker(tmp_path / "run", mode="offline", group=None) as tracker:
        tracker.step(1, {"a": 1}, [])
    (file,) = tmp_path.glob("scratch/wandb/offline-run-*/*.wandb")
    assert {(each.run.run_id, each.run.job_type) for each in read_records(file) if each.HasField("run")} == {
        ("mine", "trial")
    }
    monkeypatch.setenv("WANDB_DISABLED", "true")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    assert wandb_mode("auto") == "disabled"


@pytest.mark.parametrize(
    ("mode", "is_killed", "first"), [("online", True, 3), ("offline", True, 1), ("offline", False, 3)]
)
def test_a_resume_sends_what_follows_the_checkpoint_and_what_a_kill_may_have_lost(
    mode, is_killed, first, tmp_path, monkeypatch
):
    client = MagicMock(dir=str(tmp_path))
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", lambda **_: client)
    tracker = make_tracker(tmp_path, mode=mode)
    with nullcontext() if is_killed else tracker:
        for step in (1, 2, 3):
            tracker.step(step, step_metrics(step), [])
    client.reset_mock()
    with make_tracker(tmp_path, start_step=2, mode=mode) as tracker:
        tracker.step(3, step_metrics(3), [])
    assert [call.args[0]["step"] for call in client.log.call_args_list] == list(range(first, 4))


@pytest.mark.slow
def test_a_reward_model_s_held_out_pairs_reach_a_table(tiny_llama, tmp_path, caplog):
    folder = supervised.run("rm", tiny_llama, tmp_path / "run", log__wandb__mode="offline", log__wandb__samples=True)
    assert "wandb failed" not in caplog.text
    tables = [read_table(path) for path in folder.glob("wandb/offline-run-*/files/media/table/eval/*.json")]
    assert sorted(rows[0]["step"] for rows in tables) == [0, 2]
    for rows in tables:
        answers = {(row["prompt"], row["completion"], row["chosen"]) for row in rows}
        assert {("b", " more of it", True), ("b", " more", False)} <= answers
        assert all(isinstance(row["score"], float) for row in rows)


def test_a_table_takes_unlike_records_and_a_prompt_with_a_tool_call(tmp_path, caplog):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]}
    records = [record(prompt=[call]) | {"rewards": {}}, record(score=None) | {"rewards": {"judge": 0.5}}]
    with make_tracker(tmp_path, mode="offline", samples=True) as tracker:
        tracker.step(1, step_metrics(1) | {"eval/accuracy_low": None}, records)
    assert "wandb failed" not in caplog.text
    (path,) = tmp_path.glob("wandb/offline-run-*/files/media/table/completions*.json")
    first, second = read_table(path)
    assert first["prompt"] == 'assistant: [{"name": "look"}]'
    assert (first["reward/judge"], second["reward/judge"]) == (None, 0.5)


def test_the_process_is_left_as_it_was(tmp_path):
    before = (dict(os.environ), sys.exit, sys.excepthook)
    with make_tracker(tmp_path, mode="offline"):
        assert "WANDB_SERVICE" in os.environ
    assert (dict(os.environ), sys.exit, sys.excepthook) == before


@pytest.mark.parametrize("opened", ["before", "during"])
def test_the_caller_s_own_run_stays_open(tmp_path, opened):
    if opened == "before":
        wandb.init(mode="offline", dir=tmp_path)
    with make_tracker(tmp_path / "run", mode="offline"):
        if opened == "during":
            wandb.init(mode="offline", dir=tmp_path, reinit="finish_previous")
    wandb.run.log({"own": 1})
    assert wandb.run.summary["own"] == 1
    wandb.finish()


def test_without_a_login_wandb_is_off_and_never_prompts(caplog, capsys):
    assert wandb_mode("auto") == "disabled"
    assert (caplog.text, *capsys.readouterr()) == ("", "", "")
    assert wandb_mode("online") == "disabled"
    assert "wandb login" in caplog.text


def test_auto_follows_the_login_and_the_environment(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: not prompt)
    assert wandb_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert (wandb_mode("auto"), wandb_mode("disabled")) == ("offline", "disabled")


@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failing_wandb_costs_one_warning(tmp_path, monkeypatch, caplog, failing):
    def fail(*_, **__):
        raise RuntimeError("out of order")

    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        with make_tracker(tmp_path, mode="offline") as tracker:
            for step in (1, 2):
                tracker.step(step, step_metrics(step), [])
    assert caplog.text.count("out of order") == 1
    assert len(read_run(tmp_path).metrics) == 2
