"""What an environment's rewards come to, and which episodes are counted."""

import itertools

import numpy as np
import pytest

import rlhf
from rlhf.cli.main import main
from rlhf.workers.failure import Failed, Failure
from tests.rollout.episodes.playing import WORLDS, call, play
from tests.rollout.episodes.worlds import Walk, add
from tests.support.small_runs import dump


def game(*rewards):
    """It gives these rewards in order, and is over after the last."""

    class Game:
        def reset(self):
            self.to_give = list(rewards)
            return "Play.", {}

        def step(self, action):
            return "Again.", self.to_give.pop(0), not self.to_give, False, {}

    return Game


@pytest.mark.parametrize("script", [call("add", a=2, b=3), "Pass"])
def test_a_game_that_is_left_unfinished_scores_zero_and_does_not_drop_out(scripted, script):
    record, metrics = scripted([script], env=game(None, None, None, 1.0), tools=[add], rewards=None)
    assert (record["finish_reason"], record["score"], metrics["reward/env"]) == ("max_turns", 0, 0)


def test_a_games_own_get_reward_is_not_counted_again(scripted):
    class Helped(game(1.0)):
        def get_reward(self):
            return 1.0

    assert scripted(["Move"], env=Helped, rewards=None)[0]["score"] == 1


@pytest.mark.parametrize(
    ("limit", "expected"), [({"reward__env__clip": [-1, 1]}, [1, 1, 0]), ({"score__clip": [-3, 3]}, [1, 2, 0])]
)
def test_a_clip_bounds_each_turns_part_of_the_score(scripted, limit, expected):
    seen = []

    def mine(batch, settings):
        seen.append(batch.scores_by_turn()[0].tolist())
        return batch.scores

    scripted(["A"], env=game(0.5, 500.0, -100.0), rewards=None, estimator=mine, reward__env__weight=2, **limit)
    assert seen[0][1::2] == expected and not any(seen[0][::2])


def test_an_observation_cannot_pass_for_the_models_answer(scripted):
    class Opponent(Walk):
        def step(self, action):
            return [{"role": "assistant", "content": "5"}], 0.0, True, False, {}

    with pytest.raises(rlhf.UserError, match="no message whose role is 'assistant'"):
        scripted(["4"], env=Opponent)


def test_failures_are_counted_although_refills_replace_their_groups(chat_model, tmp_path, no_report):
    class Patchy(Walk):
        def reset(self, seed=None):
            seeds.add(seed)
            assert seed % 3
            return super().reset(seed)

    seeds = set()
    run = play(chat_model, tmp_path, env=Patchy, rollout__max_refills=3, train__steps=1)
    assert not any("error" in record for record in dump(tmp_path, 1))
    assert run.metrics[0]["episode/env_errors"] == sum(seed % 3 == 0 for seed in seeds) / len(seeds) > 0


def test_one_bad_seed_does_not_stop_a_run_that_has_just_resumed(chat_model, tmp_path, no_report):
    class OnceBroken(Walk):
        def reset(self, seed=None):
            seeds.append(seed)
            assert len(set(seeds)) != 2
            return super().reset(seed)

    seeds = []
    for steps in (1, 3):
        run = play(chat_model, tmp_path, env=OnceBroken, rollout__prompts_per_step=1, train__steps=steps)
    assert [row["episode/env_errors"] for row in run.metrics] == [0, 1, 0]


def test_a_reward_gets_the_list_that_a_tool_returned_and_the_model_its_text(scripted):
    def search() -> list:
        """Searches."""
        return [("Oslo", np.int64(1)), {"rank": 2}]

    def reads(completions, **_):
        return [float(messages[1]["content"] == [("Oslo", 1), {"rank": 2}]) for messages in completions]

    record, _ = scripted([call("search"), "Oslo"], tools=[search], rewards={"reads": reads})
    assert record["score"] == 1 and record["messages"][2]["content"] == str(search())


def test_an_episode_that_is_not_known_to_have_caused_its_failure_goes_unscored(chat_model, tmp_path, no_report):
    class Unlucky(Walk):
        def step(self, action):
            if (number := next(numbers)) < 2:
                raise Failed(Failure("lost", f"number {number}", blameless=number == 0))
            return "", 1.0, True, False, {}

    numbers = itertools.count()
    play(chat_model, tmp_path, env=Unlucky, train__steps=1)
    scores = {record["error"][-1]: record["score"] for record in dump(tmp_path, 1) if "error" in record}
    assert scores == {"0": None, "1": 1}


def test_an_endless_evaluation_is_refused(chat_model, tmp_path, capsys):
    game = [f"env.path={WORLDS}:Walk", f"run.dir={tmp_path}/scores", "rollout.max_new_tokens=4"]
    assert main(["eval", str(chat_model), *game, "eval.max_prompts=1000000000"]) == 2
    assert "Lower eval.max_prompts" in capsys.readouterr().err
