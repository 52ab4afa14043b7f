"""Small real runs for the tests of the loop."""

import json
from contextlib import contextmanager

from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlhf

PROMPTS = [
    "a",
    "the same text",
    "the same text",
    "a shared start of some length: one",
    "a shared start of some length: two",
]
# A tenth of the vocabulary ends a completion, so that lengths differ.
STOP_IDS = list(range(10, 260, 10))


def checksum(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def settings(model, folder, **changes):
    """Double underscores stand for dots."""
    return {
        "model.name": model,
        "run.dir": str(folder),
        "rollout.prompts_per_step": 4,
        "rollout.group_size": 3,
        "rollout.max_new_tokens": 8,
        "rollout.stop_ids": STOP_IDS,
        "train.steps": 2,
        "train.lr": 1e-3,
        "train.max_grad_norm": None,
        "log.tokens": True,
        "log.wandb.mode": "disabled",
        "reward.mine.in_process": True,
    } | {key.replace("__", "."): value for key, value in changes.items()}


def train(model, folder, reward=checksum, data=PROMPTS, callbacks=(), **changes):
    return rlhf.train(settings(model, folder, **changes), data=data, rewards={"mine": reward}, callbacks=callbacks)


def dump(folder, step):
    return [json.loads(line) for line in (folder / f"rollouts/step-{step:06}.jsonl").read_text().split("\n") if line]


def untimed(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if not name.startswith(("time/", "speed/"))} for row in rows]


@contextmanager
def optimizer_steps():
    """Collects (weights, gradients) before every optimiser step: the policy's, then the critic's."""
    seen = []

    def record(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        seen.append(([weight.detach().clone() for weight in weights], [weight.grad.clone() for weight in weights]))

    with register_optimizer_step_pre_hook(record):
        yield seen
