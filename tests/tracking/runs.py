"""Run folders with made-up contents."""

import json

import yaml

from rlhf.config.schema.run import LogConfig, WandbConfig
from rlhf.runs.logs import RunLogs
from rlhf.tracking.tracker import Tracker

AWKWARD_TEXTS = [
    "</script><script>window.injected = 1</script><!-- <script>",
    '<img src="missing.png" onerror="window.injected = 1"><b>bold</b> &amp; {{ 7 * 7 }}',
    "\x1b[2J\x1b]0;title\x07\x9b31m\r[/bold] [red]red[/red] :smile:",
    "שלום עולם مرحبا بالعالم \u202eoverridden",
    "lone \ud83d, separators \u2028\u2029\x85, null \x00, $\\frac{$",
]


def record(group=0, completion="good", score=1.0, prompt=None, **more):
    return {
        "group": group,
        "prompt": f"prompt {group}" if prompt is None else prompt,
        "completion": completion,
        "finish_reason": "stop",
        "score": score,
        "rewards": {"liked": score},
        **more,
    }


def step_metrics(step, reward=None):
    return {
        "step": step,
        "reward/mean": step / 10 if reward is None else reward,
        "reward/liked": step / 10,
        "kl/mean": step / 4,
        "policy/loss": 0.0,
        "policy/grad_norm": 1.5,
        "completion/length": 24.0,
        "time/step": 6.0,
    }


def make_run(folder, config=None, metrics=(), records=None, evals=None, kind="train"):
    """`records` holds completions by step; `evals` holds metrics and completions by step."""
    files = RunLogs(folder, start_step=0)
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {}, sort_keys=False))
    (folder / "run.json").write_text(json.dumps({"kind": kind, "command": ["rlhf", kind]}))
    for row in metrics:
        files.add_step(row["step"], row, (records or {}).get(row["step"], []))
    for step, (figures, completions) in (evals or {}).items():
        files.add_evaluation(step, figures, completions)
    return folder


def make_tracker(folder, start_step=0, total_steps=3, kind="train", mode="disabled", config=None, **wandb):
    config = config or {}
    wandb = WandbConfig(mode=mode, **{"project": "tests", "group": "sweep"} | wandb)
    settings = LogConfig(**config.get("log", {}) | {"wandb": wandb})
    return Tracker(folder, config, settings, kind=kind, total_steps=total_steps, start_step=start_step, run_id="abc123")
