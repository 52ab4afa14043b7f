"""Real runs on a real MCP server, a GEM game, a TextArena game, a reasoning-gym set and a user's own files."""

import sys
from pathlib import Path

import pytest

import rlhf
from rlhf.cli.main import main
from rlhf.config.load import Request
from rlhf.config.schema.inference import EvalConfig
from rlhf.data.readers.reasoning_gym import _rows
from rlhf.runs.settings import run_defaults
from rlhf.sampling.stopping import PartialCompletion
from tests.envs.playing import write
from tests.envs.test_mcp import SERVER
from tests.rollout.episodes.playing import TOKENIZER, ScriptedSampler, call, episode_settings, play
from tests.support.small_runs import dump, untimed
from tests.support.tiny import END, save_tiny

pytestmark = pytest.mark.usefixtures("no_report")

ONE_GROUP = {"train__steps": 1, "rollout__prompts_per_step": 1, "rollout__group_size": 2, "checkpoint__every": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True, max_position_embeddings=2048)


@pytest.fixture
def train(model, tmp_path, monkeypatch):
    """One step, in which a group's two episodes write one script each. A random model would earn no reward."""

    def run(*scripts, **changes):
        monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: TwoScripts(scripts))
        limits = {"rollout__max_new_tokens": 100, "rollout__stop_ids": [], "algo__kl__coef": 0}
        finished = play(model, tmp_path / "run", **ONE_GROUP | limits | changes)
        assert finished.metrics[0]["policy/grad_norm"] > 0
        return sorted(dump(finished.folder, 1), key=lambda record: -max(filter(None, record["advantages"])))

    return run


class TwoScripts(ScriptedSampler):
    def __init__(self, scripts):
        super().__init__(scripts)
        self.unstarted, self.started = list(scripts), []

    def step(self):
        request = self.waiting.pop(0)
        text = TOKENIZER.decode(request.prompt.ids)
        own = [script for script in self.started if f"<|assistant|>{script[0]}" in text]
        if not own:
            self.started.append(self.unstarted.pop(0))
        script = own[0] if own else self.started[-1]
        draft = PartialCompletion(request.sampling.stop)
        for token in [*TOKENIZER.encode(script[text.count("<|assistant|>") - 1]), END]:
            draft.add(token, -5.0, 1.0)
        return [(request, draft.completion)]


def observations(record):
    return [message["content"] for message in record["messages"][record["prompt_messages"] + 1 :: 2]]


@pytest.mark.slow
def test_an_mcp_server_trains_and_its_script_is_kept_and_found_again(train, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(SERVER).parent)
    better, worse = train(
        [call("note", text="hello"), "Done."],
        [call("act", what="raise"), "Done."],
        data=["Go."],
        rewards={"noted": lambda completions, **_: [float(one[1]["content"] == "hello") for one in completions]},
        env__mcp={"notes": {"command": [sys.executable, "server.py"]}},
    )
    assert (observations(better), better["tool_errors"], worse["tool_errors"]) == (["hello"], 0, 1)
    assert (tmp_path / "run/code/env.mcp.notes/step-000001.py").read_text() == Path(SERVER).read_text()
    monkeypatch.chdir(tmp_path)
    assert run_defaults(EvalConfig, Path("run"), Request())["env", "mcp", "notes", "cwd"] == str(Path(SERVER).parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"), [("gem:game:GuessTheNumber-v0-easy", "\\boxed{{{}}}"), ("textarena:GuessTheNumber-v0", "[{}]")]
)
def test_a_librarys_game_trains(name, form, train):
    winning = [form.format(guess) for guess in (9, 1, 2)]
    better, worse = train(winning, ["Pass."] * 3, env__name=name, env__kwargs={"max_number": 2})
    assert better["turn_rewards"][-1] == 1 > worse["turn_rewards"][-1]
    assert "range" in observations(better)[0] and better["finish_reason"] == "stop"


@pytest.mark.slow
def test_a_librarys_game_is_played_to_its_own_end(train):
    misses = [f"\\boxed{{{guess}}}" for guess in range(1, 11)]
    game = {"env__name": "gem:game:GuessTheNumber-v0-hard", "env__kwargs": {"max_number": 10**6, "max_turns": 10}}
    records = train(misses, ["Pass."], env__max_turns=None, **game)
    assert sorted((record["turns"], record["finish_reason"]) for record in records) == [(1, "stop"), (10, "stop")]


@pytest.mark.slow
def test_a_reasoning_gym_set_trains(train):
    source = "reasoning_gym:chain_sum:size=1"
    (row,) = _rows("data.train", source)
    better, worse = train(
        [f"<answer>{row['answer']}</answer>"],
        ["No idea."],
        data__train=source,
        reward="reasoning_gym",
        env__max_turns=None,
    )
    assert (better["rewards"], worse["rewards"]) == ({"reasoning_gym": 1}, {"reasoning_gym": 0})


@pytest.mark.parametrize("isolate", [False, pytest.param(None, marks=pytest.mark.slow)])
def test_a_run_keeps_its_files_and_goes_on_from_any_directory(isolate, model, tmp_path, monkeypatch, caplog):
    game = """
        class Game:
            def reset(self):
                return "Go.", {}

            def step(self, action):
                return "More.", len(action.encode()), False, False, {}
    """
    project = tmp_path / "project"
    project.mkdir()
    write(project / "game.py", game)
    write(project / "tools.py", 'def wait():\n    """Waits."""\n')
    monkeypatch.chdir(project)
    keys = {"env__path": "game.py:Game", "env__tools": "tools.py", "env__max_turns": 2, "rollout__prompts_per_step": 1}
    keys["env__isolate"] = isolate
    whole = rlhf.train(episode_settings(model, tmp_path / "whole", **keys))
    rlhf.train(episode_settings(model, tmp_path / "run", **keys, train__steps=1))
    with (project / "tools.py").open("a") as file:
        file.write("# Edited.\n")

    monkeypatch.chdir(tmp_path)
    assert main(["resume", "run", "train.steps=2", "env.timeout=5"]) == 0
    assert [row["reward/env"] for row in untimed(tmp_path / "run")] == [row["reward/env"] for row in whole.metrics]
    copies = sorted(str(file.relative_to("run/code")) for file in Path("run/code").glob("*/*"))
    assert copies == ["env.path/step-000001.py", "env.tools.0/step-000001.py", "env.tools.0/step-000002.py"]
    assert main(["eval", "run", "eval.max_prompts=2", "run.dir=evaluation"]) == 0
