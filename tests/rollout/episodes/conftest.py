import pytest

from tests.rollout.episodes.playing import ScriptedSampler, play
from tests.support.small_runs import dump
from tests.support.tiny import save_tiny


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True, max_position_embeddings=1536)


@pytest.fixture
def scripted(chat_model, tmp_path, monkeypatch, no_report):
    """Trains for a step in which the policy writes `script`. Returns the first episode's record, and the metrics."""

    def run(script, **arguments):
        monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: ScriptedSampler(script))
        usual = {
            "data": ["Go."],
            "rewards": {"one": lambda completions, **_: [1.0] * len(completions)},
            "train__steps": 1,
            "rollout__prompts_per_step": 1,
            "rollout__group_size": 2,
            "rollout__max_new_tokens": 200,
            "rollout__stop_ids": [],
            "checkpoint__every": 0,
        }
        finished = play(chat_model, tmp_path / "run", **usual | arguments)
        return dump(finished.folder, 1)[0], finished.metrics[0]

    return run
