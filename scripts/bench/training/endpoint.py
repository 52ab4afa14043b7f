"""What playing `task=calculator` through the endpoint adds to sampling, with 256 episodes at once.

python -m scripts.bench.training.endpoint [KEY=VALUE ...]

The same loop runs as `env.tools`, and as `env.agent` on two clients. The weights stay as they are, so all three sample
the same tokens, but for the turn after a malformed call, which only `env.tools` answers. The first step starts the
workers, and is shown apart.
"""

import sys
import tempfile
from statistics import median

import rlhf
from rlhf.types import Metrics
from scripts.markdown import markdown_table

KEYS = [
    "task=calculator",
    "rollout.prompts_per_step=32",
    "rollout.group_size=8",
    "env.workers=256",
    "train.steps=8",
    "data.eval=null",
    "checkpoint.every=0",
    "log.wandb.mode=disabled",
    # With equal scores there is no advantage, and so no update to wait for.
    "reward=length",
    "reward.length.target=1",
    "score.clip=[0,0]",
]
AGENTS = "scripts.bench.training.agents"
ARMS = {
    "`env.tools`": [],
    "`env.agent`, on `http.client`": [f"env.agent={AGENTS}:on_http_client"],
    "`env.agent`, on `openai`": [f"env.agent={AGENTS}:on_openai"],
}


def measure(keys: list[str]) -> list[Metrics]:
    with tempfile.TemporaryDirectory() as folder:
        run = rlhf.train([*KEYS, *keys, f"run.dir={folder}", *sys.argv[1:]])
        return [step for step in run.metrics if "time/rollout" in step]


def main() -> None:
    rlhf.tune_process()
    rows, seconds_with_tools = [], 0.0
    for name, keys in ARMS.items():
        first, *later = measure(keys)
        seconds = median(step["time/rollout"] for step in later)
        seconds_with_tools = seconds_with_tools or seconds
        tokens = median(step["completion/length"] for step in later)
        added = seconds / seconds_with_tools - 1
        rows.append([name, f"{tokens:.1f}", f"{first['time/rollout']:.1f}", f"{seconds:.1f}", f"{added:+.1%}"])
    print(markdown_table(["", "tokens an episode", "first step, s", "later steps, s", "added"], rows))


if __name__ == "__main__":
    main()
