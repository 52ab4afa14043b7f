"""Whole runs: what a hint does to the gradient, the rewards and the logs, and that no stop or process changes a run."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch

import rlhf
from rlhf.algo.estimators import rloo
from rlhf.cli.main import main
from rlhf.runs.checkpoint.manifest import read_state
from rlhf.runs.records import write_records
from rlhf.tracking.report.samples import excerpt
from rlhf.tracking.report.solved import solved_prompts
from rlhf.types import Completion
from tests.commands import enumerable
from tests.rollout.episodes.playing import ScriptedSampler, call, episode_settings
from tests.support import oracle
from tests.support.lagged import STEPS, Lab
from tests.support.launch import finish, launch_ranks
from tests.support.small_runs import dump, optimizer_steps, settings, untimed
from tests.support.tiny import save_tiny
from tests.training.distributed.test_overlap import assert_same, assert_same_bits
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")
GROUPS = list(product(enumerable.COMPLETIONS, repeat=2))


def choosing(*choices):
    return type("Fixed", (rlhf.Curriculum,), {"choose": lambda self, cursor, count: choices})


class EveryGroup(ScriptedSampler):
    """Writes each group that the enumerable policy can, once for each prompt."""

    def __init__(self, model):
        self.model, self.waiting, self.served = model, [], 0

    @torch.no_grad()
    def step(self):
        request, (group, member) = self.waiting.pop(0), divmod(self.served, 2)
        self.served += 1
        ids = GROUPS[group % len(GROUPS)][member]
        logprobs = oracle.logprobs(self.model, request.prompt.ids, ids).tolist()
        return [(request, Completion(ids, logprobs, 0.0, "stop" if ids[-1] == 0 else "length"))]


def by_its_chance(batch, options):
    """The sum over all groups is then the expected gradient, exactly."""
    chances = (batch.logprobs * batch.mask).sum(1).view(-1, 2).sum(1).exp().repeat_interleave(2)
    return rlhf.Estimate(rloo.estimate(batch, options).advantages * chances[:, None])


def test_the_gradient_is_that_of_the_reward_on_the_chosen_prompts_after_their_hints(tmp_path, monkeypatch):
    model, _ = enumerable.save_policy(tmp_path / "model")
    monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: EveryGroup(model))
    choices = [rlhf.Choice(0), rlhf.Choice(0), rlhf.Choice(1, " a")]
    keys = {"algo": "rloo", "algo.kl.coef": 0, "algo.loss.aggregation": "constant", "train.steps": 1}
    sizes = {"prompts_per_step": 3 * len(GROUPS), "group_size": 2, "max_new_tokens": 2, "stop_ids": []}
    keys |= {f"rollout.{key}": value for key, value in sizes.items()}
    with optimizer_steps() as seen:
        rlhf.train(
            settings(str(tmp_path / "model"), tmp_path / "run", **keys),
            data=enumerable.PROMPTS,
            rewards={"mine": enumerable.score},
            estimator=by_its_chance,
            curriculum=choosing(*(choice for choice in choices for _ in GROUPS)),
        )

    def expected_reward(prompt, ids):
        chances = [oracle.logprobs(model, ids, completion).sum().exp() for completion in enumerable.COMPLETIONS]
        return sum(chance * score for chance, score in zip(chances, enumerable.SCORES[prompt], strict=True))

    def error(objective):
        """The loss divides by the groups and by the most tokens."""
        return oracle.relative_error(seen[0][1], torch.autograd.grad(-objective / len(GROUPS) / 2, model.parameters()))

    assert error((2 * expected_reward("a", [1]) + expected_reward("b b", [2, 2, 1])) / 3) < 1e-3
    assert error((2 * expected_reward("a", [1]) + expected_reward("b b", [2, 2])) / 3) > 0.1
    assert error((expected_reward("a", [1]) + expected_reward("b b", [2, 2, 1])) / 2) > 0.1


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("curriculum"))
    for name, numbers in (("train", range(8)), ("held_out", range(8, 10))):
        rows = [{"prompt": f"q{number}", "kind": number % 2, "working": "A B\nC\nD"} for number in numbers]
        (lab.root / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lab


def arguments(lab, experiment, folder, **changes):
    data = {"data__train": str(lab.root / "train.jsonl"), "data__eval": str(lab.root / "held_out.jsonl")}
    keys = {"name": "adaptive", "revisits": 3, "by": "kind", "hint_column": "working", "pass_score": 9}
    keys = {f"curriculum__{key}": value for key, value in keys.items()}
    return lab.arguments(experiment, folder, **data | keys | changes)


def alone(lab, experiment):
    if not (lab.root / experiment).exists():
        assert main(["train", *arguments(lab, experiment, experiment)]) == 0
    return lab.root / experiment


def test_a_hint_is_in_the_prompt_alone_and_in_no_evaluation(lab):
    run = alone(lab, "refills")
    hinted = [row for step in range(1, STEPS + 1) for row in dump(run, step) if "hint" in row]
    tokenizer = rlhf.Run(run).tokenizer
    assert hinted and untimed(run)[-1]["curriculum/hint_share"] > 0
    for row in hinted:
        assert "A B\nC\n".startswith(row["hint"]) and tokenizer.decode(row["prompt_ids"]).endswith(row["hint"])
        assert tokenizer.decode(row["completion_ids"]).startswith(row["completion"].rstrip("\ufffd"))
    evaluated = [json.loads(line) for file in run.glob("evals/step-*") for line in file.read_bytes().splitlines()]
    assert evaluated and not any("hint" in row for row in evaluated)


def test_the_report_marks_a_hint_and_counts_no_hinted_try(tmp_path):
    failed = {"group": 0, "prompt": "3 + 4", "completion": "8", "score": 0.0}
    helped = failed | {"hint": "3 + 4 =", "completion": " 7", "score": 1.0}
    write_records(tmp_path / "step-000001.jsonl", [failed, failed, helped])
    assert solved_prompts(tmp_path, 10**6, 10)["counts"] == {"never": 1, "always": 0}
    assert excerpt(helped)["text"] == "[hint: 3 + 4 =] 7"


def test_dropped_groups_are_observed_and_their_tokens_counted(lab, tmp_path):
    scored, observed = [], []

    def seldom(completion_ids, **_):
        scored.extend(completion_ids)
        return [float(sum(ids) % 5 == 0) for ids in completion_ids]

    watching = type("Watching", (rlhf.Curriculum,), {"observe": lambda self, results: observed.extend(results)})
    config = settings(lab.model, tmp_path, rollout__max_refills=2)
    run = rlhf.train(config, data=list("abcde"), rewards={"mine": seldom}, curriculum=watching)
    assert len(scored) > 2 * 4 * 3 and [result.position for result in observed] == list(range(len(scored) // 3))
    assert run.metrics[-1]["sampled_tokens"] == sum(map(len, scored))


@pytest.mark.parametrize("experiment", ["refills", slow("lag0"), slow("episodes")])
def test_a_killed_run_resumes_bit_for_bit(lab, experiment):
    killed = lab.killed(alone(lab, experiment), f"killed-{experiment}", after=2)
    assert main(["resume", str(killed)]) == 0
    assert_same_bits(killed, alone(lab, experiment))
    states = [read_state(run / f"checkpoints/step-{STEPS:06}")["stage"] for run in (killed, alone(lab, experiment))]
    assert states[0] == states[1] and any("hint" in row for row in dump(killed, 3) + dump(killed, 4))


@pytest.mark.slow
def test_a_fork_onto_other_rows_forgets_the_old_ones(lab):
    other = [f"data.train={lab.root}/held_out.jsonl", "data.eval=null", "train.steps=3"]
    assert main(["fork", str(alone(lab, "refills")), str(lab.root / "fork"), "--step", "2", *other]) == 0
    known = read_state(lab.root / "fork/checkpoints/step-000003")["stage"]["curriculum"]["rows"]["rows"]
    assert set(known) == {"0", "1"}


@pytest.mark.slow
def test_two_trainers_and_a_sampling_process_run_the_same_experiment(lab):
    commands = [
        ["train", *arguments(lab, "refills", "two")],
        ["train", *arguments(lab, "refills", "remote", rollout__processes=1)],
    ]
    for rank in launch_ranks([commands] * 2):
        finish(rank)
    assert_same(lab.root / "two", alone(lab, "refills"))
    assert_same_bits(lab.root / "remote", alone(lab, "refills"))


@pytest.mark.parametrize("history", ["append", slow("template")])
def test_an_episode_goes_on_from_its_hint(history, tmp_path, monkeypatch):
    script = [f"{call('add', a=0, b=0)}</think>{call('add', a=1, b=2)}", "Three."]
    monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: ScriptedSampler(script))
    sizes = {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 200, "stop_ids": []}
    keys = {"env.tools": ["tests.rollout.episodes.worlds:add"], "env.history": history, "env.isolate": False}
    keys |= {"train.steps": 1, "reward.length.target": 1} | {f"rollout.{key}": value for key, value in sizes.items()}
    model, hint = save_tiny(tmp_path / "model", chat=True, max_position_embeddings=1536), "<think>\nLet me try a sum."
    run = rlhf.train(
        episode_settings(model, tmp_path / "run", **keys), data=["Go."], curriculum=choosing(rlhf.Choice(0, hint))
    )
    record = dump(Path(run.folder), 1)[0]
    assert record["hint"] == hint and run.tokenizer.decode(record["prompt_ids"]).endswith(hint)
    assert "Let me" not in json.dumps(record["messages"]) + run.tokenizer.decode(record["completion_ids"])
    # The call inside the thought is not run.
    assert [message["content"] for message in record["messages"] if message["role"] == "tool"] == ["3"]
