"""Small runs whose samples are older than the weights, and the slow way to tell which weights wrote them."""

import gc
import json
import os
import shutil
import signal

import peft
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.cli.main import main
from rlhf.runs.checkpoint.store import read_tensors
from tests.support import oracle
from tests.support.launch import overrides
from tests.support.small_runs import PROMPTS, checksum, dump, settings
from tests.support.tiny import save_tiny

STEPS = 4
PPO = {"algo": "ppo", "algo__kl__target": 0.1, "algo__kl__horizon": 50, "train__minibatches": 2}
EXPERIMENTS = {
    "lag0": PPO,
    "lag1": PPO | {"rollout__lag": 1},
    # A reward model scores on the main thread, and a format in a worker.
    "lag2": {"rollout__lag": 2, "reward__model__type": "model", "reward__format__pattern": "[a-m]"},
    # It starts from an adapter, which a trainer merges in float32 and a sampler in bf16.
    "bf16": {"rollout__lag": 1, "train__precision": "bf16"},
    "lora": {"rollout__lag": 1, "model__lora__rank": 2},
    "refills": {"rollout__lag": 1, "rollout__max_refills": 2, "reward__mine__path": "tests.support.lagged:seldom"},
    "episodes": {
        "rollout__lag": 1,
        "env__path": "tests.rollout.episodes.worlds:Walk",
        "env__max_turns": 2,
        "reward__mine__path": "tests.support.lagged:total_walked",
    },
}


def by_step(completion_ids, trainer_state, **_):
    """Reports the step that it is told."""
    step = trainer_state.global_step + 1
    assert step <= trainer_state.max_steps
    return [{"score": score, "step": step} for score in checksum(completion_ids)]


def seldom(completion_ids, **_):
    return [float(sum(ids) % 5 == 0) for ids in completion_ids]


def total_walked(completions, environments, **_):
    return [environment.total for environment in environments]


def fails_at_step_3(completion_ids, trainer_state, **_):
    """While the variable `OUTAGE` is set."""
    if trainer_state.global_step == 2 and os.environ.get("OUTAGE"):
        raise ConnectionError("the judge is down")
    return by_step(completion_ids, trainer_state)


def signals_at_step_3(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2 and os.environ.get("OUTAGE"):
        os.kill(os.getpid(), signal.SIGTERM)
    return by_step(completion_ids, trainer_state)


def dies_at_step_3(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2 and os.environ.get("OUTAGE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return by_step(completion_ids, trainer_state)


def looks_around(completion_ids, trainer_state, **_):
    """Also reports what its process holds."""
    kinds = [type(thing) for thing in gc.get_objects()]
    held = {"optimisers": sum(issubclass(kind, torch.optim.Optimizer) for kind in kinds)}
    return [score | held for score in by_step(completion_ids, trainer_state)]


class Lab:
    def __init__(self, root):
        self.root, self.model = root, save_tiny(root / "model", chat=True, tie_word_embeddings=True)
        self._scorer = save_tiny(root / "scorer", seed=1, auto_class=AutoModelForSequenceClassification, num_labels=1)
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"])
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(self.model), lora).save_pretrained(root / "adapter")
        (root / "prompts.txt").write_text("\n".join(PROMPTS))
        (root / "held_out.txt").write_text("one\ntwo")

    def arguments(self, name, folder, **changes):
        common = {
            "data__train": str(self.root / "prompts.txt"),
            "data__eval": str(self.root / "held_out.txt"),
            "reward__mine__path": "tests.support.lagged:by_step",
            "rollout__prompts_per_step": 3,
            "rollout__max_new_tokens": 5,
            "train__steps": STEPS,
            "train__lr": 3e-4,
            "eval__every": 2,
            "checkpoint__every": 1,
            "checkpoint__keep": STEPS,
        }
        paths = {"lag2": {"reward__model__name": self._scorer}, "bf16": {"model__name": str(self.root / "adapter")}}
        common |= paths.get(name, {})
        return overrides(settings(self.model, self.root / folder, **common | EXPERIMENTS[name] | changes))

    def alone(self, name):
        """The experiment's run on one process, in one go."""
        if not (self.root / name).exists():
            assert main(["train", *self.arguments(name, name)]) == 0
        return self.root / name

    def killed(self, source, target, after):
        """A copy of a run, as a kill leaves it whose last checkpoint is of the step `after`."""
        copy = shutil.copytree(source, self.root / target)
        for step in range(after + 1, STEPS + 1):
            shutil.rmtree(copy / f"checkpoints/step-{step:06}")
        (copy / "summary.json").unlink()
        return copy

    def error_of_weights(self, run, weights_step, records):
        """How far the sampler's log-probabilities are from a plain pass with the weights after that step."""
        model = AutoModelForCausalLM.from_pretrained(self.model)
        if weights_step:
            stored = read_tensors(run / f"checkpoints/step-{weights_step:06}", "model-weights")
            for name, tensor in stored:
                model.get_parameter(name.removeprefix("model.")).data.copy_(tensor)
        with torch.no_grad():
            expected = [oracle.logprobs(model, row["prompt_ids"], row["completion_ids"]) for row in records]
        found = [torch.tensor(row.get("sampler_logprobs", row["logprobs"])) for row in records]
        return float((torch.cat(found) - torch.cat(expected)).abs().max())


def samples(run):
    """All that was written and scored, in training and in evaluations."""
    rows = [row for step in range(1, STEPS + 1) for row in dump(run, step)]
    evaluations = sorted(run.glob("evals/step-*.jsonl"))
    rows += [json.loads(line) for file in evaluations for line in file.read_text().split("\n") if line]
    assert len(evaluations) == 3
    return [(row["prompt"], row["completion"], row.get("completion_ids"), row["rewards"]["mine"]) for row in rows]
