"""One workload on this trainer."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rlhf
from rlhf.chat.renderer import ParsedTurn, Renderer
from rlhf.sampling.stopping import StopRule
from scripts.bench.comparison import tools
from scripts.bench.comparison.workloads import LEARNING_RATE, WEIGHTS, Workload, checksum
from scripts.bench.measure import seconds_since_launch


def run(workload: Workload, rows: list[dict[str, Any]], steps: int, algo: str) -> dict[str, Any]:
    rlhf.tune_process()
    step_ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        config = {
            "algo": algo,
            "algo.kl.coef": workload.kl_coef,
            "model.name": workload.model,
            "data.shuffle": False,
            "rollout.prompts_per_step": workload.prompts,
            "rollout.group_size": workload.group_size,
            "rollout.max_new_tokens": workload.new_tokens,
            "rollout.stop_ids": list(workload.extra_stop_ids),
            "train.steps": steps,
            "train.lr": LEARNING_RATE,
            "train.precision": "fp32",
            "checkpoint.every": 0,
            "log.tokens": True,
            "log.wandb.mode": "disabled",
            "run.dir": folder,
        }
        if workload.turns > 1:
            config |= _with_tools(workload, patches)
        metrics = rlhf.train(
            config,
            data=rows,
            rewards=checksum,
            tools=[tools.look_up] if workload.turns > 1 else [],
            callbacks=lambda *_: step_ends.append(seconds_since_launch()),
        ).metrics
        dumps = [_read(file) for file in sorted(Path(folder, "rollouts").iterdir())]
    return {
        "startup": step_ends[0] - metrics[0]["time/step"],
        "step_seconds": [row["time/step"] for row in metrics],
        "lengths": [[len(row["completion_ids"]) for row in dump] for dump in dumps],
        "phases": [{name: value for name, value in row.items() if name.startswith("time/")} for row in metrics],
        "flop": [_least_flop(workload, dump) for dump in dumps],
    }


def _with_tools(workload: Workload, patches: ExitStack) -> dict[str, Any]:
    """Scripts the calls, and returns the further keys."""
    script = tools.Script(workload.turns)

    def parse(chat: Renderer, prompt_ids: list[int], turn_ids: list[int], *_: Any) -> ParsedTurn:
        text = chat._decode(turn_ids)
        message: Any = script.reply(chat._decode(prompt_ids), text)
        return ParsedTurn(message, text, message.get("tool_calls", []), [])

    def ends_only_at_the_limit(rule: StopRule, ids: list[int]) -> str | None:
        return "length" if len(ids) >= rule.max_new_tokens else None

    patches.enter_context(patch.object(Renderer, "parse", parse))
    patches.enter_context(patch.object(StopRule, "reason", ends_only_at_the_limit))
    return {
        "model.chat_template": tools.chat_template(),
        "env.max_turns": workload.turns,
        "env.max_tokens": tools.MAX_TOKENS,
    }


def _read(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _least_flop(workload: Workload, dump: list[dict[str, Any]]) -> float:
    """A GRPO step's matrix products: per weight and token, 2 to sample, 2 for the reference and 6 to train.

    Each distinct prefix of a prompt counts once, and the head only on completions. Attention is left out.
    """
    body, head = WEIGHTS[workload.model]

    def cost(rows: list[dict[str, Any]]) -> int:
        prompts = {tuple(row["prompt_ids"]) for row in rows}
        prefixes = {prompt[: length + 1] for prompt in prompts for length in range(len(prompt))}
        appended = sum(len(row["completion_ids"]) for row in rows)
        written = appended - sum(row.get("policy_mask", []).count(0) for row in rows)
        return body * (len(prefixes) + appended - len(rows)) + head * written

    trained = [row for row in dump if workload.kl_coef or any(row["advantages"])]
    return (4 if workload.kl_coef else 2) * cost(dump) + 6 * cost(trained)
