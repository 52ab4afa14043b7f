"""All of RLHF on generated data: sft, rm, PPO, DPO and eval. docs/results/learning.md#the-whole-pipeline describes it.

A rule prefers kind reviews to harsh ones. It labels the pairs and judges the results.
PPO sees only the reward model, and DPO only the pairs.
"""

import argparse
import json
import random
import re
import shlex
import sys
from itertools import product
from pathlib import Path
from typing import Any

KIND = ("great", "lovely", "fresh", "charming", "clever", "warm", "superb", "delightful")
HARSH = ("awful", "dull", "stale", "clumsy", "cold", "boring", "messy", "dreadful")
PLAIN = ("long", "short", "quiet", "modern")
FRAMES = ("How was the {}?", "Describe the {}.", "Review the {}.", "What about the {}?", "Rate the {}.", "And the {}?")
TOPICS = re.findall(
    r"\w+",
    "film book meal hotel concert museum play show game trip lecture party garden album wedding tour festival "
    "restaurant speech parade circus opera market beach cruise lesson picnic dance gallery village",
)
HELD_OUT_PROMPTS = 48
LEAST_ACCURACY = 0.85


def merit(answer: str) -> int:
    """One up for each different kind word, and one down for each harsh one."""
    words = set(re.findall(r"[a-z]+", answer.lower()))
    return len(words.intersection(KIND)) - len(words.intersection(HARSH))


def rule(completions: list[str], **_: Any) -> list[int]:
    return [merit(text) for text in completions]


def write_data(folder: Path) -> None:
    """The held-out files share no prompt with the training files."""
    chance = random.Random(0)

    def answer() -> str:
        return " It was {}, {} and {}.".format(*chance.sample(KIND + HARSH + PLAIN, 3))

    def pair() -> dict[str, str]:
        rejected, chosen = sorted([answer(), answer()], key=merit)
        return {"chosen": chosen, "rejected": rejected} if merit(chosen) > merit(rejected) else pair()

    prompts = [frame.format(topic) for frame, topic in product(FRAMES, TOPICS)]
    chance.shuffle(prompts)
    folder.mkdir(parents=True, exist_ok=True)
    splits = {"train": (prompts[HELD_OUT_PROMPTS:], 2, 5), "test": (prompts[:HELD_OUT_PROMPTS], 1, 4)}
    for split, (asked, answers_each, pairs_each) in splits.items():
        files = {
            "prompts": [{"prompt": prompt} for prompt in asked],
            "answers": [{"prompt": prompt, "completion": answer()} for prompt in asked * answers_each],
            "pairs": [{"prompt": prompt, **pair()} for prompt in asked * pairs_each],
        }
        for name, rows in files.items():
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def commands(model: str, folder: Path) -> list[list[str]]:
    sft, reward_model = folder / "sft/model", folder / "rm/model"

    def stage(command: str, name: str, start: str | Path, data: str, settings: str) -> list[str]:
        files = [f"data.train={folder}/data/{data}-train.jsonl", f"data.eval={folder}/data/{data}-test.jsonl"]
        brief = "eval.every=0 checkpoint.every=0"  # A stage takes minutes, so it is evaluated at its two ends only.
        return [command, f"model.name={start}", *files, f"run.dir={folder / name}", *f"{settings} {brief}".split()]

    supervised = "train.batch_size=16 train.lr=1e-4 train.schedule=linear"
    ppo = (
        "algo=ppo algo.kl.coef=0.05 rollout.prompts_per_step=8 rollout.group_size=3 rollout.max_new_tokens=12 "
        "train.steps=12 train.lr=3e-5 critic.lr=3e-5 algo.estimator.lam=0.95"
    )
    judged = [f"reward.rule.path={__file__}:rule", "eval.samples=2"]
    # `rlhf eval` takes these from a run of `train`. DPO's model is given the same.
    as_for_ppo = [f"data.eval={folder}/data/prompts-test.jsonl", "rollout.max_new_tokens=12"]

    def evaluation(name: str, run: str, against: str, settings: list[str]) -> list[str]:
        models = [str(folder / run), f"against={folder / against / 'model'}"]
        return ["eval", *models, *judged, *settings, f"run.dir={folder / name}"]

    return [
        stage("sft", "sft", model, "answers", supervised),
        stage("rm", "rm", sft, "pairs", f"{supervised} train.warmup_steps=4"),
        [
            *stage("train", "ppo", sft, "prompts", ppo),
            f"reward.model.name={reward_model}",
            f"critic.name={reward_model}",
        ],
        stage("dpo", "dpo", sft, "pairs", "train.batch_size=16 train.lr=1e-5 train.schedule=linear"),
        evaluation("eval", "ppo", "sft", ["reward.model.weight=0"]),
        evaluation("eval-dpo", "dpo", "sft", as_for_ppo),
        evaluation("eval-dpo-ppo", "dpo", "ppo", as_for_ppo),
    ]


def verdict(folder: Path) -> bool:
    held_out = json.loads((folder / "rm/metrics.jsonl").read_text().splitlines()[-1])
    ppo, dpo, between = (
        json.loads((folder / name / "eval.json").read_text())["difference"]["reward/rule"]
        for name in ("eval", "eval-dpo", "eval-dpo-ppo")
    )
    accuracy, low, high = (held_out[f"eval/accuracy{end}"] for end in ("", "_low", "_high"))
    print(f"The reward model's held-out accuracy: {accuracy:.3f} [{low:.3f}, {high:.3f}]; wanted {LEAST_ACCURACY}.")
    figure = "{mean:.3f} [{low:.3f}, {high:.3f}]"
    print(f"PPO's gain over sft on the rule: {figure.format(**ppo)}; wanted above 0.")
    print(f"DPO's gain over sft on the rule: {figure.format(**dpo)}; wanted above 0.")
    print(f"DPO minus PPO: {figure.format(**between)}.")
    return accuracy >= LEAST_ACCURACY and ppo["low"] > 0 and dpo["low"] > 0


def main() -> int:
    from rlhf.cli.main import main as rlhf

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the base model")
    parser.add_argument("--output", type=Path, default=Path("runs/pipeline"), help="finished stages in it are kept")
    arguments = parser.parse_args()
    write_data(arguments.output / "data")
    for command in commands(arguments.model, arguments.output):
        if command[0] == "eval" and Path(command[-1].removeprefix("run.dir="), "eval.json").exists():
            continue
        print(f"\n$ rlhf {shlex.join(command)}", flush=True)
        if code := rlhf(command):
            return code
    return 0 if verdict(arguments.output) else 1


if __name__ == "__main__":
    sys.exit(main())
